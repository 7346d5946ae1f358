"""The few metrics that tell how a run is going, and how they are written for people."""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Headline(NamedTuple):
    label: str
    metrics: tuple[str, ...]
    """The first that a run has stands for it."""

    def metric_among(self, names: Collection[str]) -> str | None:
        return next((name for name in self.metrics if name in names), None)


REWARD = Headline("reward", ("critic/score/mean",))
LOSS = Headline("loss", ("train/loss",))
LENGTH = Headline("length", ("response_length/mean",))
# Without a reference model, the only KL is that to the policy before the step.
KL = Headline("KL", ("actor/reward_kl_penalty", "actor/kl_loss", "actor/ppo_kl"))
ENTROPY = Headline("entropy", ("actor/entropy",))
GAP = Headline("log-prob gap", ("rollout_corr/log_prob_abs_diff",))
GRADIENT = Headline("gradient norm", ("actor/grad_norm", "train/grad_norm"))


def validation_headlines(names: Iterable[str]) -> dict[str, str]:
    """By metric, its label."""
    return {
        name: name.partition("/")[2]
        for name in names
        if name == "val/loss" or (name.startswith("val-core/") and name.rpartition("/")[2].startswith("mean@"))
    }


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def compact_line(step: int, metrics: dict[str, float]) -> str:
    shown = [(one.label, one.metric_among(metrics)) for one in (REWARD, LOSS, LENGTH, KL, ENTROPY)]
    parts = [f"{label} {figure(metrics[name]):6}" for label, name in shown if name]
    if seconds := metrics.get("timing_s/step"):
        parts += [f"{figure(metrics['perf/total_num_tokens'] / seconds)} tokens/s", duration(seconds)]
    parts += [f"| val {label} {figure(metrics[name])}" for name, label in validation_headlines(metrics).items()]
    return "  ".join([f"step {step:<4}", *parts])
