"""The driver's part in tools and agents: telling the workers how to run them, and their metrics."""

import functools
import math
import sys
from typing import Any

import numpy as np

from config.schema import Config
from config.system.machine import usable_memory
from reward.tools.pool import Schemas, ToolPool
from rollout.agents.chat_template import format_of, written_call
from rollout.agents.conversation import AgentContext
from rollout.agents.encoding import ChatEncoder
from rollout.agents.runner import Agents
from rollout.agents.tool_formats import tool_parsers
from rollout.agents.trace import FAULTS
from rollout.batch import Array
from rollout.engines.settings import EngineSettings
from rollout.tokenizer import Tokenizer
from trainer.cluster.generation_client import GenerationClient
from trainer.data.examples import Example
from trainer.data.image_processing import ImageProcessing
from trainer.episodes.agent_images import AgentImages
from trainer.monitoring.metrics import Metrics, mean_max_min

# A model whose template writes no calls has learnt a format from its system prompt or in SFT, usually this one.
DEFAULT_FORMAT = "hermes"
# By default, agents may take this share of a node's memory if each needs about as much as Python with a client does.
AGENTS_MEMORY_FRACTION, BYTES_PER_AGENT, MOST_AGENTS = 0.25, 2**26, 256


def agent_row(example: Example) -> dict[str, Any]:
    """Return what an agent loop is told of a row."""
    names = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
    return {name: getattr(example, name) for name in names}


def start_agents(client: GenerationClient, config: Config, schemas: Schemas | None) -> None:
    """Let the workers start the tools and the agent, if the run has any."""
    if config.rollout.has_agents:
        nodes = config.rollout.nnodes if config.has_separate_engines else config.trainer.nnodes
        timeout_s, replicas = config.reward.startup_timeout_s, client.replica_count / nodes
        build = functools.partial(build_agents, client.settings, schemas, timeout_s, replicas_per_node=replicas)
        client.replicas.start_agents(build)


def build_agents(
    settings: EngineSettings,
    schemas: Schemas | None,
    timeout_s: float,
    tokenizer: Tokenizer,
    replicas_per_node: float = 1,
) -> Agents:
    """Start the tools, the user's agent and the thread that serves them. This runs on a worker."""
    limits, agent, data = settings.rollout.multi_turn, settings.rollout.agent, settings.data
    variables = data.apply_chat_template_kwargs
    call = None if limits.format else written_call(tokenizer, variables)
    parser = tool_parsers()[limits.format or (call and format_of(call)) or DEFAULT_FORMAT]
    processing = ImageProcessing.of(tokenizer, data) if settings.has_images else None
    encoder = ChatEncoder(tokenizer, variables, AgentImages(processing, tokenizer, data) if processing else None)
    context = AgentContext(
        encoder, parser, limits, variables, schemas or [], data.system_prompt, agent.keep_thinking, agent.max_contexts
    )
    user_agent, most_at_once = None, sys.maxsize
    if agent.is_custom:
        from rollout.agents.user_agent import UserAgent  # Only these runs should import the web server.

        fitting = AGENTS_MEMORY_FRACTION * usable_memory() / BYTES_PER_AGENT / max(1, replicas_per_node)
        user_agent, most_at_once = (
            UserAgent(agent, timeout_s),
            agent.max_processes or min(MOST_AGENTS, math.ceil(fitting)),
        )
    return Agents(context, ToolPool(limits, timeout_s), user_agent, agent.timeout_s, most_at_once)


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors."""
    metrics = mean_max_min(f"{prefix}num_turns", np.array([trace.turns for trace in traces]))
    metrics |= mean_max_min(f"{prefix}tool_call_counts", np.array([len(trace.tool_rewards) for trace in traces]))
    if not prefix:
        metrics |= mean_max_min("agent/branches", np.array([1 + len(trace.branches) for trace in traces]))
        metrics["agent/refused_requests"] = sum(trace.refusals for trace in traces)
        metrics |= mean_max_min("timing_s/agent_loop/tool_calls", np.array([trace.waited_s for trace in traces]))
    return metrics | {f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces) for fault in FAULTS}
