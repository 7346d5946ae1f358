"""The driver's part in tools and agents: telling the workers how to run them, and their metrics."""

from collections import Counter
from typing import Any

import numpy as np

from config.schema import Config
from rollout.batch import Array
from rollout.chat.trace import FAULTS
from rollout.environments.tools.client import Schemas
from trainer.cluster.generation_client import GenerationClient
from trainer.data.examples import Example
from trainer.episodes.agent_setup import service_settings
from trainer.monitoring.metrics import Metrics, mean_max_min


def agent_row(example: Example) -> dict[str, Any]:
    """Return what an agent loop is told of a row."""
    names = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
    return {name: getattr(example, name) for name in names}


def start_agents(client: GenerationClient, config: Config, schemas: Schemas | None) -> None:
    """Let the workers start the tools and the agent, if the run has any."""
    if config.rollout.has_agents:
        nodes = config.rollout.nnodes if config.has_separate_engines else config.trainer.nnodes
        client.replicas.start_agents(
            service_settings(config, schemas, client.replica_count / nodes)
        )


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors."""
    metrics = mean_max_min(f"{prefix}num_turns", np.array([trace.turns for trace in traces]))
    metrics |= mean_max_min(
        f"{prefix}tool_call_counts", np.array([len(trace.tool_rewards) for trace in traces])
    )
    if not prefix:
        metrics |= mean_max_min(
            "agent/branches", np.array([1 + len(trace.branches) for trace in traces])
        )
        metrics |= sum((trace.counts for trace in traces), Counter[str]())
        metrics["agent/refused_requests"] = sum(trace.refusals for trace in traces)
        metrics |= mean_max_min(
            "timing_s/agent_loop/tool_calls", np.array([trace.waited_s for trace in traces])
        )
    return metrics | {
        f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces)
        for fault in FAULTS
    }
