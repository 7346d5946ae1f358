"""The scheduler's metrics: what a batch holds, how stale it is, and what the engines have done."""

import math
from collections import Counter

import numpy as np

from rollout.batch import Array, Batch
from rollout.chat.trace import FAULTS
from rollout.replica import EngineWork
from trainer.curriculum.base import Group
from trainer.data.prompts import PromptSet
from trainer.episodes.buffer import Buffer
from trainer.monitoring.metrics import Metrics, episode_metrics, mean_max_min, source_metrics

OFF_POLICY = "training/off_policy"


def batch_metrics(episodes: Batch, rows: PromptSet, max_prompt_length: int) -> Metrics:
    """Describe a step's episodes: as a whole, by their source, and by what their agents did."""
    metrics = episode_metrics(episodes, max_prompt_length)
    if names := rows.source_names([prompt.row for prompt in episodes.prompts.values()]):
        metrics |= source_metrics(episodes, dict(zip(episodes.prompts, names, strict=True)))
    return metrics if episodes.traces is None else metrics | trace_metrics(episodes.traces)


def buffer_metrics(buffer: Buffer, groups: list[Group], batch: Batch, work: EngineWork) -> Metrics:
    """Say how far generation has run ahead of the batch that these groups form."""
    if not buffer.mode.runs_ahead:
        return {}
    metrics = off_policy_metrics(batch, buffer.versions) | {
        "training/trained_groups": len(groups),
        "training/buffered_groups": len(buffer.groups),
    }
    as_partial: Metrics = {
        "partial/generated_tokens": work.tokens,
        "partial/groups_put_off": len(buffer.groups),
        "partial/max_staleness": buffer.step - groups[0].started,
    }
    return metrics | as_partial if buffer.mode.reports_as_partial else metrics


def off_policy_metrics(batch: Batch, versions: list[int]) -> Metrics:
    """Return how many steps old the episodes' weights are. `versions` has the last steps' ones."""
    has_tokens = batch.lengths > 0
    first = batch.weight_versions[batch.offsets[:-1][has_tokens]]
    last = batch.weight_versions[batch.offsets[1:][has_tokens] - 1]
    worst, least = len(versions) - np.searchsorted(versions, [first, last], side="right")
    return {
        **mean_max_min(f"{OFF_POLICY}/trajectory_spans", worst - least + 1),
        **mean_max_min(f"{OFF_POLICY}/trajectory_staleness", least),
        **mean_max_min(f"{OFF_POLICY}/trajectory_staleness_worst", worst),
    }


def stale_metrics(buffer: Buffer, stale: list[Group]) -> Metrics:
    """Describe the groups that were dropped as too old, in a mode that drops them."""
    if not buffer.mode.drops_stale:
        return {}
    ages = np.array([buffer.step - group.started + 1 for group in stale])
    name = f"{OFF_POLICY}/evicted_samples"
    return {name: len(stale), **mean_max_min(f"{name}_staleness", ages)}


def work_metrics(work: EngineWork, replicas: int) -> Metrics:
    """Return the work of the average replica since the last batch."""
    metrics = {
        "perf/engine/busy_s": work.seconds / replicas,
        "perf/engine/steps": work.steps / replicas,
        "perf/engine/tokens": work.tokens / replicas,
        "perf/engine/replicas": replicas,
    }
    if math.isfinite(work.quickest_step_s):
        metrics["perf/engine/token_latency_s"] = work.quickest_step_s
    return metrics


def trace_metrics(traces: Array, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors."""
    by_episode = {
        f"{prefix}num_turns": [trace.turns for trace in traces],
        f"{prefix}tool_call_counts": [len(trace.tool_rewards) for trace in traces],
    }
    metrics: Metrics = {
        f"{prefix}tool_errors/{fault}": sum(trace.faults[fault] for trace in traces)
        for fault in FAULTS
    }
    if not prefix:
        by_episode["agent/branches"] = [1 + len(trace.branches) for trace in traces]
        by_episode["timing_s/agent_loop/tool_calls"] = [trace.waited_s for trace in traces]
        metrics |= sum((trace.counts for trace in traces), Counter[str]())
        metrics["agent/refused_requests"] = sum(trace.refusals for trace in traces)
    for name, values in by_episode.items():
        metrics |= mean_max_min(name, np.array(values))
    return metrics
