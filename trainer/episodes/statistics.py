"""The scheduler's metrics: what a batch holds, how stale it is, and what the engines have done."""

import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from config.schema import Mode
from rollout.batch import Batch
from rollout.chat.trace import FAULTS
from rollout.replica import EngineWork
from trainer.curriculum.base import Group
from trainer.data.prompts import PromptSet
from trainer.episodes.buffer import Buffer
from trainer.monitoring.metrics import Metrics, episode_metrics, mean_max_min, source_metrics

OFF_POLICY = "training/off_policy"
COUNTS = ("episodes", "failures", "_samples", "_tokens", "_prompts", "never_solved")
"""The endings of the metrics that add up over environments."""


def batch_metrics(episodes: Batch, rows: Mapping[str, PromptSet]) -> Metrics:
    """Describe a step's episodes: as a whole, by their source, and by what their agents did.

    `rows` has those of each environment.
    """
    prompts = episodes.prompts
    limits = [rows[prompts[group_id].environment].limit for group_id in episodes.groups.tolist()]
    metrics = episode_metrics(episodes, np.array(limits))
    names: dict[int, str] = {}
    for environment, own_rows in rows.items():
        own = {key: one.row for key, one in prompts.items() if one.environment == environment}
        names |= zip(own, own_rows.source_names(list(own.values())) or (), strict=False)
    if names:
        metrics |= source_metrics(episodes, names)
    return metrics | trace_metrics(episodes)


def merged_metrics(by_environment: Mapping[str, Metrics]) -> Metrics:
    """Return each environment's metrics under its name, with the sums of those that are counts."""
    if "" in by_environment:
        return by_environment[""]
    merged: Metrics = {}
    for environment, metrics in by_environment.items():
        for name, value in metrics.items():
            merged[name if name.startswith("source/") else f"source/{environment}/{name}"] = value
            if name.endswith(COUNTS) or name.startswith("judge/"):
                merged[name] = merged.get(name, 0) + value
    return merged


def buffer_metrics(
    buffers: list[Buffer], groups: list[Group], batch: Batch, work: EngineWork
) -> Metrics:
    """Say how far generation has run ahead of the batch that these groups form."""
    longest = max(buffers, key=lambda buffer: len(buffer.versions))
    if not longest.mode.runs_ahead:
        return {}
    buffered = sum(len(buffer.groups) for buffer in buffers)
    metrics = off_policy_metrics(batch, longest.versions) | {
        "training/trained_groups": len(groups),
        "training/buffered_groups": buffered,
    }
    as_partial: Metrics = {
        "partial/generated_tokens": work.tokens,
        "partial/groups_put_off": buffered,
        "partial/max_staleness": longest.step - min(group.started for group in groups),
    }
    return metrics | as_partial if longest.mode.reports_as_partial else metrics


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


def stale_metrics(mode: Mode, step: int, stale: list[Group]) -> Metrics:
    """Describe the groups that were dropped as too old, in a mode that drops them."""
    if not mode.drops_stale:
        return {}
    ages = np.array([step - group.started + 1 for group in stale])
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


def trace_metrics(batch: Batch, prefix: str = "") -> Metrics:
    """Return the statistics of turns, tool calls and tool errors, over the agents' episodes."""
    if batch.traces is None or not (traces := list(filter(None, batch.traces))):
        return {}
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
