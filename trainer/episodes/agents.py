"""The driver's part in tools and agent loops: checking them, and telling the workers how to run them."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from config.errors import first_line
from config.findings import Finding
from config.schema import MODEL, ROLLOUT, DataConfig, RolloutConfig
from reward.function import to_json_value
from reward.tools.pool import Schemas, ToolPool
from rollout.agents.chat_template import continuation, format_of, written_call
from rollout.agents.conversation import FAULTS, AgentContext
from rollout.agents.runner import Agents, load_agent_loop
from rollout.agents.tool_formats import tool_parsers
from rollout.batch import Array
from rollout.engines.settings import EngineSettings
from rollout.tokenizer import Tokenizer
from trainer.cluster.generation_client import GenerationClient
from trainer.data.examples import Example
from trainer.monitoring.metrics import Metrics, mean_max_min

FORMAT_KEY = f"{ROLLOUT}.multi_turn.format"
# A model whose template writes no calls has learnt a format from its system prompt or in SFT, usually this one.
DEFAULT_FORMAT = "hermes"


def agent_row(example: Example) -> dict[str, Any]:
    """Return what an agent loop is told of a row."""
    names = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
    return {name: getattr(example, name) for name in names}


def start_agents(client: GenerationClient, schemas: Schemas | None, startup_timeout_s: float) -> None:
    """Let the workers start the tools and the agent loop, if the run has any."""
    if client.settings.rollout.has_agents:
        client.replicas.start_agents(functools.partial(build_agents, client.settings, schemas, startup_timeout_s))


def build_agents(settings: EngineSettings, schemas: Schemas | None, timeout_s: float, tokenizer: Tokenizer) -> Agents:
    """Start the tools and build the agent runner. This runs on a worker."""
    limits, variables = settings.rollout.multi_turn, settings.data.apply_chat_template_kwargs
    if schemas:
        variables = variables | {"tools": schemas}
    tools = ToolPool(limits, timeout_s)
    call = None if limits.format else written_call(tokenizer, settings.data.apply_chat_template_kwargs)
    parser = tool_parsers()[limits.format or (call and format_of(call)) or DEFAULT_FORMAT]
    return Agents(AgentContext(tokenizer, limits, variables, tools, parser), settings.rollout.agent, to_json_value)


def agent_findings(
    rollout: RolloutConfig, data: DataConfig, schemas: Schemas | None, tokenizer: Tokenizer, is_launch: bool
) -> Iterator[Finding]:
    """Check that the agent loop loads, that the chat template can show tools, and that their calls can be read."""
    if load_agent_loop(rollout.agent):
        yield Finding("agents", "pass", f"{rollout.agent.path} has an agent loop.")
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
    call = written_call(tokenizer, variables)
    yield _format_finding(rollout.multi_turn.format, call, is_launch or bool(data.system_prompt))


def _format_finding(chosen: str | None, call: str | None, may_assume: bool) -> Finding:
    """Compare the user's format with the template's `call`. With neither, the default holds if `may_assume` is set."""
    found, known = call and format_of(call), ", ".join(tool_parsers())
    if chosen and found and tool_parsers()[chosen] is not tool_parsers()[found]:
        text = f"{FORMAT_KEY} is {chosen}, but the chat template writes calls as {found}."
        return Finding("tools", "warn", f"{text} Remove the key, unless the model has learnt to write {chosen}.")
    if chosen or found:
        return Finding("tools", "pass", f"Calls are read as {chosen or found}.")
    if call:
        text = f"No parser reads the tool calls that the chat template writes, such as {call.strip()!r:.200}."
        return Finding("tools", "fail", f"{text} Add one with register_tool_parser, or set {FORMAT_KEY}: {known}.")
    text = "The chat template writes no tool calls, so their format is not known"
    if may_assume:
        return Finding("tools", "warn", f"{text}. They are read as {DEFAULT_FORMAT}, unless you set {FORMAT_KEY}.")
    return Finding("tools", "fail", f"{text}. Set {FORMAT_KEY} to the one that the model has learnt: {known}.")


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors."""
    metrics = mean_max_min(f"{prefix}num_turns", np.array([trace.turns for trace in traces]))
    metrics |= mean_max_min(f"{prefix}tool_call_counts", np.array([len(trace.tool_rewards) for trace in traces]))
    if not prefix:
        metrics |= mean_max_min("timing_s/agent_loop/tool_calls", np.array([trace.waited_s for trace in traces]))
    return metrics | {f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces) for fault in FAULTS}
