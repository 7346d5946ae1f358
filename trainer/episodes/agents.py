"""The driver's part in tools and agent loops: checking them, and telling the workers how to run them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from config.errors import first_line
from config.findings import Finding
from config.schema import MODEL, Config
from reward.function import plain
from reward.tools.pool import Schemas, ToolPool
from rollout.agents.conversation import FAULTS, AgentContext, continuation
from rollout.agents.runner import Agents, load_agent_loop
from rollout.batch import Array
from rollout.tokenizer import Tokenizer
from trainer.cluster.workers import Workers
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet
from trainer.monitoring.metrics import Metrics, spread


def agents_view(example: Example) -> dict[str, Any]:
    return {
        name: getattr(example, name) for name in ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
    }


def start_agents(workers: Workers, prompts: PromptSet) -> None:
    if workers.config.rollout.has_agents:
        workers.group.start_agents(functools.partial(build_agents, workers.config, prompts.encoder.tools))


def build_agents(config: Config, schemas: Schemas | None, tokenizer: Tokenizer) -> Agents:
    """Runs on a worker."""
    limits, variables = (
        config.rollout.multi_turn,
        config.data.apply_chat_template_kwargs | ({"tools": schemas} if schemas else {}),
    )
    tools = ToolPool(limits, config.reward.startup_timeout_s, schemas or [])
    return Agents(AgentContext(tokenizer, limits, variables, tools), config.rollout.agent, plain)


def agent_findings(config: Config, schemas: Schemas | None, tokenizer: Tokenizer) -> Iterator[Finding]:
    if load_agent_loop(config.rollout.agent):
        yield Finding("agents", "pass", f"{config.rollout.agent.path} has an agent loop.")
    if not schemas:
        return
    names, variables = [schema["function"]["name"] for schema in schemas], config.data.apply_chat_template_kwargs
    try:
        prompt = tokenizer.render([{"role": "user", "content": "?"}], True, **variables | {"tools": schemas})
        if "OUTPUT" not in tokenizer.backend.decode(
            continuation(tokenizer, [{"role": "tool", "content": "OUTPUT"}], variables)
        ):
            raise ValueError("it leaves it out")
    except Exception as error:  # A template is a program, and may raise anything.
        fix = f"Set {MODEL}.custom_chat_template."
        yield Finding("tools", "fail", f"The chat template cannot write a tool's message: {first_line(error)}. {fix}")
        return
    if config.data.system_prompt or all(name in prompt for name in names):
        yield Finding("tools", "pass", ", ".join(names))
    else:
        fix = "Describe them in data.system_prompt, unless the model knows them already."
        yield Finding("tools", "warn", f"The chat template does not show the model its tools. {fix}")


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    metrics = spread(f"{prefix}num_turns", np.array([trace.turns for trace in traces]))
    metrics |= spread(f"{prefix}tool_call_counts", np.array([len(trace.tool_rewards) for trace in traces]))
    return metrics | {f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces) for fault in FAULTS}
