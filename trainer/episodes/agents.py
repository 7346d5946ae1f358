"""The driver's part in tools and agent loops: checking them, and telling the workers how to run them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from config.errors import first_line
from config.findings import Finding
from config.schema import MODEL, AgentConfig, DataConfig
from reward.function import to_json_value
from reward.tools.pool import Schemas, ToolPool
from rollout.agents.conversation import FAULTS, AgentContext, continuation
from rollout.agents.runner import Agents, load_agent_loop
from rollout.batch import Array
from rollout.engines.settings import EngineSettings
from rollout.tokenizer import Tokenizer
from trainer.cluster.generation_client import GenerationClient
from trainer.data.examples import Example
from trainer.monitoring.metrics import Metrics, mean_max_min


def agent_row(example: Example) -> dict[str, Any]:
    """Return what an agent loop is told of a row."""
    names = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
    return {name: getattr(example, name) for name in names}


def start_agents(client: GenerationClient, schemas: Schemas | None, startup_timeout_s: float) -> None:
    """Let the workers start the tools and the agent loop, if the run has any."""
    if client.settings.rollout.has_agents:
        client.group.start_agents(functools.partial(build_agents, client.settings, schemas, startup_timeout_s))


def build_agents(settings: EngineSettings, schemas: Schemas | None, timeout_s: float, tokenizer: Tokenizer) -> Agents:
    """Start the tools and build the agent runner. This runs on a worker."""
    limits, variables = settings.rollout.multi_turn, settings.data.apply_chat_template_kwargs
    if schemas:
        variables = variables | {"tools": schemas}
    tools = ToolPool(limits, timeout_s)
    return Agents(AgentContext(tokenizer, limits, variables, tools), settings.rollout.agent, to_json_value)


def agent_findings(
    agent: AgentConfig, data: DataConfig, schemas: Schemas | None, tokenizer: Tokenizer
) -> Iterator[Finding]:
    """Check that the agent loop loads, and that the chat template can show tools and their output."""
    if load_agent_loop(agent):
        yield Finding("agents", "pass", f"{agent.path} has an agent loop.")
    if not schemas:
        return
    names, variables = [schema["function"]["name"] for schema in schemas], data.apply_chat_template_kwargs
    try:
        prompt = tokenizer.render([{"role": "user", "content": "?"}], True, **variables | {"tools": schemas})
        tool_turn = continuation(tokenizer, [{"role": "tool", "content": "OUTPUT"}], variables)
        if "OUTPUT" not in tokenizer.backend.decode(tool_turn):
            raise ValueError("it leaves it out")
    except Exception as error:  # A template is a program, and may raise anything.
        fix = f"Set {MODEL}.custom_chat_template."
        yield Finding("tools", "fail", f"The chat template cannot write a tool's message: {first_line(error)}. {fix}")
        return
    if data.system_prompt or all(name in prompt for name in names):
        yield Finding("tools", "pass", ", ".join(names))
    else:
        fix = "Describe them in data.system_prompt, unless the model knows them already."
        yield Finding("tools", "warn", f"The chat template does not show the model its tools. {fix}")


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors."""
    metrics = mean_max_min(f"{prefix}num_turns", np.array([trace.turns for trace in traces]))
    metrics |= mean_max_min(f"{prefix}tool_call_counts", np.array([len(trace.tool_rewards) for trace in traces]))
    return metrics | {f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces) for fault in FAULTS}
