"""Read which agent and which scorer a row asks for, and whether the run would give it those."""

from typing import Any

from config.errors import suggestion
from config.schema import REWARD_MODEL, ROLLOUT, RewardConfig, RolloutConfig

TOOL_AGENT, SINGLE_TURN_AGENT = BUILT_IN_AGENTS = ("tool_agent", "single_turn_agent")


def agent_problem(name: Any, rollout: RolloutConfig) -> str | None:
    """Return why a row with this `agent_name` would be played by another agent, if it would."""
    agent = rollout.agent
    if not is_given(name) or (agent.path and name == agent.name):
        return None
    if agent.is_custom:
        key = "command" if agent.command else "path" if agent.path else "openenv_url"
        cause, cure = f"{ROLLOUT}.agent.{key} plays every row", "Remove that setting"
    elif name not in BUILT_IN_AGENTS:
        cause = "there is no such agent"
        hint = suggestion(f"{name!s:.60}", BUILT_IN_AGENTS).strip()
        cure = (
            f"{hint} Write {' or '.join(BUILT_IN_AGENTS)}, or name your own in "
            f"{ROLLOUT}.agent.path and agent.name"
        ).strip()
    elif name == TOOL_AGENT and not rollout.has_tools:
        cause = "the run has no tools"
        cure = (
            f"Set {ROLLOUT}.multi_turn.enable=true, and name them in its function_tool_path, "
            "tool_config_path or mcp_config_path"
        )
    else:
        return None
    return (
        f"the row asks for the agent {name!r:.60}, but {cause}. {cure}, or set "
        "data.agent_name_key=null to ignore the column in all rows."
    )


def uses_tools(name: Any, rollout: RolloutConfig) -> bool:
    """Return whether a row with this `agent_name` is offered the run's tools."""
    agent = name if is_given(name) else rollout.agent.default_agent_loop
    return rollout.has_tools and agent != SINGLE_TURN_AGENT


def style_problem(style: Any, reward: RewardConfig) -> str | None:
    """Return why a row with this `reward_model.style` would get another scorer, if it would."""
    has_model = reward.reward_model.enable or reward.judge.is_on
    if str(style).strip().lower() != "model" or has_model:
        return None
    return (
        f"the row asks for a reward model, but the run has none. Set {REWARD_MODEL}.enable=true "
        "and its model's path, or set data.reward_style_key=null to ignore the style in all rows."
    )


def uses_reward_model(style: Any, reward: RewardConfig) -> bool:
    """Return whether the reward model scores a row of this style."""
    # Published data also has styles such as rule-lighteval/MATH_v2.
    return reward.reward_model.enable and not str(style).strip().lower().startswith("rule")


def is_given(value: Any) -> bool:
    """Return whether a cell holds anything. pandas fills gaps with NaN."""
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and value == value
