"""The few metrics that tell how a run is going, as the terminal and the report show them."""

from collections.abc import Collection, Iterable
from typing import NamedTuple


class Headline(NamedTuple):
    """A key quantity of a run, such as its reward, with the label under which it is shown."""

    label: str
    metrics: tuple[str, ...]
    """The metrics that can supply it, in order of preference."""

    def metric_among(self, names: Collection[str]) -> str | None:
        """Return the preferred metric among those that a run has logged, if there is one."""
        return next((name for name in self.metrics if name in names), None)


REWARD = Headline("reward", ("critic/score/mean",))
LOSS = Headline("loss", ("train/loss", "distillation/loss"))
ACCURACY = Headline("accuracy", ("train/accuracy",))
MARGIN = Headline("margin", ("train/margin",))
LENGTH = Headline("length", ("response_length/mean",))
# Without a reference model, the only KL is that to the policy before the step.
KL = Headline("KL", ("actor/reward_kl_penalty", "actor/kl_loss", "actor/ppo_kl"))
ENTROPY = Headline("entropy", ("actor/entropy",))
GAP = Headline("log-prob gap", ("rollout_corr/log_prob_abs_diff",))
GRADIENT = Headline("gradient norm", ("actor/grad_norm", "train/grad_norm"))
FAILURE_KINDS = ("policy", "infrastructure")


def validation_headlines(names: Iterable[str]) -> dict[str, str]:
    """Return the main validation metrics among `names`, each mapped to its label."""
    return {
        name: name.partition("/")[2]
        for name in names
        if name in ("val/loss", "val/accuracy", "val-core/mean")
        or (name.startswith("val-core/") and name.rpartition("/")[2].startswith("mean@"))
    }


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def compact_line(step: int, metrics: dict[str, float], seconds_left: float | None = None) -> str:
    """Return a step's short line, which is for people."""
    shown = [
        (headline.label, headline.metric_among(metrics))
        for headline in (REWARD, LOSS, ACCURACY, MARGIN, LENGTH, KL, ENTROPY)
    ]
    parts = [f"{label} {format_number(metrics[name]):6}" for label, name in shown if name]
    failures = [
        f"{count:g} {kind}"
        for kind in FAILURE_KINDS
        if (count := metrics.get(f"reward/{kind}_failures"))
    ]
    parts += [f"failures: {', '.join(failures)}"] if failures else []
    if seconds := metrics.get("timing_s/step"):
        if (tokens := metrics.get("perf/total_num_tokens")) is not None:
            parts.append(f"{format_number(tokens / seconds)} tokens/s")
        parts.append(format_duration(seconds))
    if seconds_left is not None:
        parts.append(f"{format_duration(seconds_left)} left")
    parts += [
        f"| val {label} {format_number(metrics[name])}"
        for name, label in validation_headlines(metrics).items()
    ]
    return "  ".join([f"step {step:<4}", *parts])
