"""The metrics of agents and their tools."""

from collections import Counter

import numpy as np

from rollout.batch import Array
from rollout.chat.trace import FAULTS
from trainer.monitoring.metrics import Metrics, mean_max_min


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
