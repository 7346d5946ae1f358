"""Statistics of a step, under verl's names."""

import numpy as np

from config.schema import Config
from rollout.batch import Array, Batch, Finish

Metrics = dict[str, float]


def spread(name: str, values: Array) -> Metrics:
    if not len(values):
        return {}
    return {f"{name}/mean": values.mean(dtype=float), f"{name}/max": values.max(), f"{name}/min": values.min()}


def episode_metrics(episodes: Batch, config: Config) -> Metrics:
    prompts = episodes.prompt_lengths
    return {
        **spread("critic/score", episodes.scores[~np.isnan(episodes.scores)]),
        **spread("prompt_length", prompts),
        "prompt_length/clip_ratio": np.mean(prompts >= config.data.max_prompt_length),
        **spread("response_length", episodes.lengths),
        "response_length/clip_ratio": np.mean(episodes.finish == Finish.LENGTH),
        "response/aborted_ratio": np.mean(episodes.lengths == 0),
    }


def batch_metrics(batch: Batch) -> Metrics:
    returns = batch.returns[batch.mask]
    metrics = {
        **spread("critic/rewards", batch.row_sums(batch.rewards)),
        **spread("critic/advantages", batch.advantages[batch.mask]),
        **spread("critic/returns", returns),
    }
    if batch.values is not None:
        values = batch.values[batch.mask]
        metrics |= spread("critic/values", values)
        metrics["critic/vf_explained_var"] = 1 - np.var(returns - values) / (np.var(returns) + 1e-5)
    return metrics


def policy_metrics(batch: Batch) -> Metrics:
    """Of rows that the actor has computed: its entropy, and how far the sampler's log-probs are from its own."""
    gap = (batch.old_log_probs - batch.sampler_log_probs)[batch.mask]
    return {
        "actor/entropy": batch.entropy[batch.mask].mean(),
        "rollout_corr/log_prob_abs_diff": np.abs(gap).mean(),
        "rollout_corr/kl": -gap.mean(),
    }


def speed_metrics(episodes: Batch, timings: Metrics, devices: int) -> Metrics:
    generated = int(episodes.lengths.sum())
    tokens = generated + int(episodes.prompt_lengths.sum())
    seconds = timings["timing_s/step"]
    metrics = {
        "perf/total_num_tokens": tokens,
        "perf/time_per_step": seconds,
        "perf/throughput": tokens / seconds / devices,
    }
    for phase in ("gen", "ref", "values", "adv", "update_critic", "update_actor"):
        if f"timing_s/{phase}" in timings:
            count = generated if phase == "gen" else tokens
            metrics[f"timing_per_token_ms/{phase}"] = 1000 * timings[f"timing_s/{phase}"] / max(count, 1)
    return metrics
