"""Read the settings, metrics and samples in a run folder, even while the run is writing to it."""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line, one_line
from config.secrets import KnownSecrets
from config.show import stored_settings
from trainer.console.headlines import format_duration, format_number, validation_headlines
from trainer.monitoring.metrics_file import read_steps
from trainer.monitoring.mode_advice import mode_advice
from trainer.storage.run_folder import METRICS, NEVER_SOLVED, RECORD, Course
from trainer.storage.upgrade import read_record

# Each phase is the sum of these metrics under timing_s/. All of them are part of timing_s/step.
PHASES = {
    "generation": ("prompts", "gen", "gen_max"),
    "weight sync": ("update_weights",),
    "rewards": ("reward",),
    "log-probs and values": ("old_log_prob", "ref", "values"),
    "actor update": ("update_actor",),
    "critic update": ("update_critic",),
}
BETWEEN_STEPS = {"validation": ("testing",), "checkpoints": ("save_checkpoint",)}
BARREN_STEPS = 5
Series = dict[int, float]
"""The values of one metric, by step."""
MetricsReader = Callable[[Path], dict[str, Series]]


@dataclass(frozen=True)
class History:
    """The settings and the logged metrics of one run."""

    folder: Path
    settings: dict[str, Any]
    """The run's config, by dotted key."""
    metrics: dict[str, Series]
    forked_at: int = 0
    """The step at which the run has left another. The metrics of that step are the other's."""

    @staticmethod
    def of(folder: Path, read_metrics: MetricsReader | None = None) -> "History":
        """Read a run folder. Raise `UserError` if it is none, or is damaged."""
        try:
            record = read_record("run", folder / RECORD)
            settings = stored_settings(record["config"])
            metrics = (read_metrics or _read_metrics)(folder / METRICS)
            return History(folder, settings, metrics, int(Course(**record["course"]).forked_at))
        except (FileNotFoundError, NotADirectoryError):
            nearby = [
                *folder.glob(f"*/{RECORD}"),
                *folder.glob(f"*/*/{RECORD}"),
                *folder.parent.glob(RECORD),
            ]
            fix = (
                f"Did you mean {min(nearby).parent}?"
                if nearby
                else "Name the trainer.default_local_dir of a run."
            )
            raise UserError(f"{folder} is not a run folder: it holds no {RECORD}. {fix}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{folder} cannot be read ({first_line(error)}). Copy it again."
            ) from None

    @property
    def last_step(self) -> int:
        return max((max(series) for series in self.metrics.values()), default=0)

    @property
    def own_steps(self) -> int:
        return max(0, self.last_step - self.forked_at)

    def own(self, name: str) -> Series:
        """Return a metric at the steps that this run has taken itself."""
        series = self.metrics.get(name, {})
        return (
            {step: series[step] for step in series if step > self.forked_at}
            if self.forked_at
            else series
        )

    def total(self, name: str) -> float:
        """Return the sum of a metric over the run's own steps."""
        return sum(self.own(name).values())

    def validation(self) -> dict[str, Series]:
        """Return the main validation curves by label."""
        return {
            label: self.metrics[name] for name, label in validation_headlines(self.metrics).items()
        }

    def accuracies_out_of_range(self) -> list[str]:
        """Return the labels of the validation curves that are named `acc`, yet are no share."""
        return [
            label
            for label, series in self.validation().items()
            if label.split("/")[-2:-1] == ["acc"]
            and any(value < 0 or value > 1 for value in series.values())
        ]

    def seconds_by_phase(self) -> dict[str, float]:
        """Return the total time of each phase, with the rest of the steps' time under "other"."""
        seconds = {
            phase: sum(self.total(f"timing_s/{name}") for name in names)
            for phase, names in (PHASES | BETWEEN_STEPS).items()
        }
        other = self.total("timing_s/step") - sum(seconds[phase] for phase in PHASES)
        return seconds | {"other": max(0, other)}

    def never_solved(self) -> list[dict[str, Any]]:
        """Return the rows that the rollout budget has listed as never solved."""
        with suppress(OSError, ValueError, KeyError):
            return KnownSecrets().hide(
                read_record("never_solved", self.folder / NEVER_SOLVED)["rows"]
            )
        return []

    def sources_without_signal(self) -> Iterator[str]:
        """Yield a sentence for each data source that has taught nothing in the latest steps."""
        for name in self.metrics:
            if match := re.fullmatch(r"source/(.+)/no_signal_ratio", name, re.DOTALL):
                series = self.own(name)
                last_with_signal = max(
                    (step for step, share in series.items() if share < 1), default=-1
                )
                barren = [step for step in series if step > last_with_signal]
                if len(barren) >= BARREN_STEPS:
                    yield (
                        f"The source {one_line(match[1])} has given no signal since step "
                        f"{min(barren)}: the responses to each of its prompts scored the same, so "
                        "nothing was learnt from them."
                    )

    @property
    def drops_groups(self) -> bool:
        """Whether dynamic sampling or the rollout budget has left out any group."""
        names = (name for name in self.metrics if name.endswith("filter_groups/evicted_samples"))
        return any(map(self.total, names))

    def judge_summary(self) -> str | None:
        """Return what the judge has cost, if the run has one."""
        parts = []
        for prefix, phase in (("judge/", "training"), ("val-aux/judge/", "validation")):
            if calls := self.total(f"{prefix}calls"):
                read = self.total(f"{prefix}prompt_tokens")
                written = self.total(f"{prefix}completion_tokens")
                tokens = f"read {read:,.0f} tokens and wrote {written:,.0f}"
                verb = tokens if read else "did not count its tokens"
                parts.append(f"In {phase}, the judge {verb}, in {calls:,.0f} call(s).")
        if unreadable := self.total("judge/unreadable_replies"):
            parts.append(f"{unreadable:,.0f} of its replies in training could not be read.")
        return " ".join(parts) or None

    def budget_summary(self) -> str | None:
        """Return what the rollout budget has saved and found, if the run has one."""
        if not (generated := self.total("rollout_budget/generated_tokens")):
            return None
        saved = self.total("rollout_budget/saved_tokens")
        unsolved = self.metrics["rollout_budget/never_solved"]
        text = (
            f"The rollout budget generated {generated:,.0f} tokens, and saved about {saved:,.0f}: "
            f"{saved / (saved + generated):.0%} of what full groups for the same prompts would "
            "have taken."
        )
        if count := unsolved[max(unsolved)]:
            text += (
                f" {count:,.0f} prompt(s) were never solved, and may have wrong labels: see "
                f"{NEVER_SOLVED}."
            )
        return text


def _read_metrics(file: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    for step, values in read_steps(file):
        for name, value in values.items():
            metrics[name][step] = value
    return dict(metrics)


def summary(history: History, model: Path) -> Iterator[str]:
    """Yield the lines that end a run's output.

    They cover all of its own steps, including those before a resume.
    """
    for label, series in history.validation().items():
        ends = (
            f"{format_number(series[step])} at step {step}"
            for step in sorted({min(series), max(series)})
        )
        yield f"Validation, {one_line(label)}: {' -> '.join(ends)}"
    seconds = history.seconds_by_phase()
    if total := sum(seconds.values()):
        longest_first = sorted(seconds.items(), key=lambda item: -item[1])
        parts = (
            f"{phase} {own / total:.0%}" for phase, own in longest_first if own / total >= 0.005
        )
        since = f" since the fork at step {history.forked_at}" if history.forked_at else ""
        yield (
            f"{history.own_steps} step(s){since} took {format_duration(total)}: {', '.join(parts)}."
        )
    # A short trial ends before the warning about steps without signal is due.
    if (norms := history.own("actor/grad_norm")) and not any(norms.values()):
        yield (
            "The actor's gradient was zero in every step, so it has learnt nothing. Read some "
            "responses in the report, and check the reward function on them."
        )
    yield from history.sources_without_signal()
    if judge := history.judge_summary():
        yield judge
    if budget := history.budget_summary():
        yield budget
    yield from mode_advice(
        history.settings, {name: own for name in history.metrics if (own := history.own(name))}
    )
    yield f"The trained model is in {model}"
    yield f"To see the run: tandem report {shlex.quote(str(history.folder))}"
