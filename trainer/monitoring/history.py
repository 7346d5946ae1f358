"""Read the settings, metrics and samples in a run folder, even while the run is writing to it."""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.show import stored_settings
from trainer.console.headlines import format_duration, format_number, validation_headlines
from trainer.monitoring.mode_advice import mode_advice
from trainer.storage.run_folder import FORMAT, METRICS, NEVER_SOLVED, RECORD, step_files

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
Series = dict[int, float]
"""The values of one metric, by step."""


@dataclass(frozen=True)
class History:
    """The settings and the logged metrics of one run."""

    folder: Path
    settings: dict[str, Any]
    """The run's config, by dotted key."""
    metrics: dict[str, Series]

    @staticmethod
    def of(folder: Path) -> "History":
        """Read a run folder. Raise `UserError` if it is none, or is damaged."""
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise UserError(f"{folder} has format {record['format']}, from a newer Tandem. Upgrade to open it.")
            return History(folder, stored_settings(record["config"]), _read_metrics(folder / METRICS))
        except (FileNotFoundError, NotADirectoryError):
            nearby = [*folder.glob(f"*/{RECORD}"), *folder.glob(f"*/*/{RECORD}"), *folder.parent.glob(RECORD)]
            fix = f"Did you mean {min(nearby).parent}?" if nearby else "Name the trainer.default_local_dir of a run."
            raise UserError(f"{folder} is not a run folder: it holds no {RECORD}. {fix}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder} cannot be read ({first_line(error)}). Copy it again.") from None

    @property
    def last_step(self) -> int:
        return max((max(series) for series in self.metrics.values()), default=0)

    def total(self, name: str) -> float:
        """Return the sum of a metric over all steps."""
        return sum(self.metrics.get(name, {}).values())

    def validation(self) -> dict[str, Series]:
        """Return the main validation curves by label."""
        return {label: self.metrics[name] for name, label in validation_headlines(self.metrics).items()}

    def seconds_by_phase(self) -> dict[str, float]:
        """Return the total time of each phase, with the rest of the steps' time under "other"."""
        seconds = {
            phase: sum(self.total(f"timing_s/{name}") for name in names)
            for phase, names in (PHASES | BETWEEN_STEPS).items()
        }
        return seconds | {"other": max(0, self.total("timing_s/step") - sum(seconds[phase] for phase in PHASES))}

    def samples(self) -> list[dict[str, Any]]:
        """Return the stored sample responses of each step that has some, the oldest first."""
        samples = []
        for file in reversed(step_files(self.folder, "samples").values()):
            with suppress(OSError, ValueError):  # A running job may have deleted the file meanwhile.
                samples.append(json.loads(file.read_bytes()))
        return samples

    def never_solved(self) -> list[dict[str, Any]]:
        """Return the rows that the rollout budget has listed as never solved."""
        with suppress(OSError, ValueError, KeyError):
            return json.loads((self.folder / NEVER_SOLVED).read_bytes())["rows"]
        return []

    def budget_summary(self) -> str | None:
        """Return what the rollout budget has saved and found, if the run has one."""
        if not (generated := self.total("rollout_budget/generated_tokens")):
            return None
        saved, unsolved = self.total("rollout_budget/saved_tokens"), self.metrics["rollout_budget/never_solved"]
        text = (
            f"The rollout budget generated {generated:,.0f} tokens, and saved about {saved:,.0f}: "
            f"{saved / (saved + generated):.0%} of what full groups for the same prompts would have taken."
        )
        if count := unsolved[max(unsolved)]:
            text += f" {count:,.0f} prompt(s) were never solved, and may have wrong labels: see {NEVER_SOLVED}."
        return text


def _read_metrics(file: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    lines = file.read_bytes().splitlines() if file.is_file() else []
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # A line may be half written.
            logged = json.loads(line)
            for name, value in logged["data"].items():
                if isinstance(value, int | float):
                    metrics[name][int(logged["step"])] = value
    return dict(metrics)


def summary(history: History, model: Path) -> Iterator[str]:
    """Yield the lines that end a run's output. They cover all of its steps, including those before a resume."""
    for label, series in history.validation().items():
        ends = (f"{format_number(series[step])} at step {step}" for step in sorted({min(series), max(series)}))
        yield f"Validation, {label}: {' -> '.join(ends)}"
    seconds = history.seconds_by_phase()
    if total := sum(seconds.values()):
        fractions = {phase: seconds[phase] / total for phase in sorted(seconds, key=lambda phase: -seconds[phase])}
        parts = (f"{phase} {fraction:.0%}" for phase, fraction in fractions.items() if fraction >= 0.005)
        yield f"{history.last_step} step(s) took {format_duration(total)}: {', '.join(parts)}."
    if budget := history.budget_summary():
        yield budget
    yield from mode_advice(history.settings, history.metrics)
    yield f"The trained model is in {model}"
    yield f"To see the run: tandem report {shlex.quote(str(history.folder))}"
