"""Compute the statistics of a step, under verl's metric names."""

from collections import Counter

import numpy as np

from rollout.batch import Array, Batch, Finish, as_numbers
from trainer.data.examples import TURNS

Metrics = dict[str, float]
MOST_SOURCES = 64
"""Only this many sources of a batch, the commonest, get metrics of their own."""


def mean_max_min(name: str, values: Array) -> Metrics:
    """Return the mean, maximum and minimum of `values` under `name`, or nothing if it is empty."""
    if not len(values):
        return {}
    return {
        f"{name}/mean": values.mean(dtype=float),
        f"{name}/max": values.max(),
        f"{name}/min": values.min(),
    }


def episode_metrics(episodes: Batch, max_prompt_length: int | Array) -> Metrics:
    """Return the statistics of scores, lengths and the reward function's numeric fields."""
    lengths = episodes.response_lengths
    prompt_lengths = _first_context_lengths(episodes)
    answered, truncated = lengths > 0, episodes.finish == Finish.LENGTH
    return {
        **mean_max_min("critic/score", episodes.scores[~np.isnan(episodes.scores)]),
        **mean_max_min("prompt_length", prompt_lengths),
        "prompt_length/clip_ratio": np.mean(episodes.prompt_lengths >= max_prompt_length),
        **mean_max_min("response_length", lengths),
        **mean_max_min("sampled_tokens", episodes.row_sums(episodes.sampled)),
        "response_length/clip_ratio": truncated.mean(),
        **mean_max_min("response_length_non_aborted", lengths[answered]),
        "response_length_non_aborted/clip_ratio": truncated.sum() / max(answered.sum(), 1),
        "response/aborted_ratio": 1 - answered.mean(),
        **mean_max_min("num_turns", np.full(len(episodes), TURNS)),
        **_solve_counts(episodes),
        **_means("reward", {name: as_numbers(column) for name, column in episodes.extras.items()}),
    }


def _first_context_lengths(episodes: Batch) -> Array:
    """Return the tokens that the model saw before its first reply.

    An agent may not have used the row's prompt.
    """
    if episodes.restarts is None:
        return episodes.prompt_lengths
    lengths = episodes.prompt_lengths
    rows = zip(episodes.split(episodes.restarts), episodes.split(episodes.sampled), strict=True)
    for row, (restarts, sampled) in enumerate(rows):
        if sampled.any():
            lengths[row] = sampled.argmax() + (0 if restarts[0] else lengths[row])
    return lengths


def source_metrics(episodes: Batch, names: dict[int, str]) -> Metrics:
    """Return the share, the rewards and the length of each source's episodes.

    `names` has each group's source.
    """
    columns = {name: as_numbers(column) for name, column in episodes.extras.items()}
    columns |= {"score": episodes.scores, "response_length": episodes.response_lengths}
    sources = [names[group_id] for group_id in episodes.groups.tolist()]
    metrics = source_shares(list(names.values()))
    for name, _ in Counter(sources).most_common(MOST_SOURCES):
        is_own = np.array(sources) == name
        metrics |= _means(
            f"source/{name}", {field: column[is_own] for field, column in columns.items()}
        )
    return metrics


def source_shares(sources: list[str] | None) -> Metrics:
    return {
        f"source/{name}/share": count / len(sources or ())
        for name, count in Counter(sources).most_common(MOST_SOURCES)
    }


def _means(prefix: str, columns: dict[str, Array]) -> Metrics:
    known = {name: column[np.isfinite(column)] for name, column in columns.items()}
    return {f"{prefix}/{name}/mean": values.mean() for name, values in known.items() if len(values)}


def _solve_counts(episodes: Batch) -> Metrics:
    """Count the prompts for which none, all or some of the responses scored above 0."""
    scored = ~np.isnan(episodes.scores)
    _, group, sizes = np.unique(episodes.groups[scored], return_inverse=True, return_counts=True)
    solved = np.bincount(group, episodes.scores[scored] > 0)
    none, every = int((solved == 0).sum()), int((solved == sizes).sum())
    return {
        "batch/solve_none": none,
        "batch/solve_all": every,
        "batch/solve_partial": len(sizes) - none - every,
    }


def speed_metrics(episodes: Batch, timings: Metrics, devices: int) -> Metrics:
    """Return the step's token count, its throughput per device, and each phase's time per token."""
    generated = int(episodes.lengths.sum())
    tokens = generated + int(episodes.prompt_lengths.sum())
    seconds = timings["timing_s/step"]
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / devices,
    }
    if "perf/engine/busy_s" in timings:
        waited = sum(
            timings.get(f"timing_s/{phase}", 0) for phase in ("prompts", "gen", "gen_max", "reward")
        )
        metrics["perf/devices"] = devices
        metrics["perf/idle_share/trainer"] = waited / seconds
        metrics["perf/idle_share/generation"] = max(0, 1 - timings["perf/engine/busy_s"] / seconds)
    for phase in ("gen", "ref", "values", "adv", "update_critic", "update_actor"):
        if f"timing_s/{phase}" in timings:
            count = generated if phase == "gen" else tokens
            metrics[f"timing_per_token_ms/{phase}"] = (
                1000 * timings[f"timing_s/{phase}"] / max(count, 1)
            )
    return metrics
