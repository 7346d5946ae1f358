"""Read a run folder, also while its run is writing to it."""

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
from trainer.console.headlines import duration, figure, validation_headlines
from trainer.storage.run_folder import FORMAT, METRICS, RECORD, step_files

# By the names under timing_s. These lie within `step`.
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


@dataclass(frozen=True)
class History:
    folder: Path
    settings: dict[str, Any]
    """By dotted key."""
    metrics: dict[str, Series]

    @staticmethod
    def of(folder: Path) -> "History":
        try:
            record = json.loads((folder / RECORD).read_bytes())
            if record["format"] > FORMAT:
                raise UserError(f"{folder} has format {record['format']}, from a newer Tandem. Upgrade to open it.")
            return History(folder, stored_settings(record["config"]), _read_metrics(folder / METRICS))
        except (FileNotFoundError, NotADirectoryError):
            near = [*folder.glob(f"*/{RECORD}"), *folder.glob(f"*/*/{RECORD}"), *folder.parent.glob(RECORD)]
            fix = f"Did you mean {min(near).parent}?" if near else "Name the trainer.default_local_dir of a run."
            raise UserError(f"{folder} is no run folder: it holds no {RECORD}. {fix}") from None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{folder} cannot be read ({first_line(error)}). Copy it again.") from None

    @property
    def last_step(self) -> int:
        return max((max(series) for series in self.metrics.values()), default=0)

    def total(self, name: str) -> float:
        return sum(self.metrics.get(name, {}).values())

    def validation(self) -> dict[str, Series]:
        """By label."""
        return {label: self.metrics[name] for name, label in validation_headlines(self.metrics).items()}

    def seconds_by_phase(self) -> dict[str, float]:
        seconds = {
            phase: sum(self.total(f"timing_s/{name}") for name in names)
            for phase, names in (PHASES | BETWEEN_STEPS).items()
        }
        return seconds | {"other": max(0, self.total("timing_s/step") - sum(seconds[phase] for phase in PHASES))}

    def samples(self) -> list[dict[str, Any]]:
        found = []
        for file in reversed(step_files(self.folder, "samples").values()):
            with suppress(OSError, ValueError):  # The run may have thinned it out meanwhile.
                found.append(json.loads(file.read_bytes()))
        return found


def _read_metrics(file: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    for line in file.read_bytes().splitlines() if file.is_file() else ():
        with suppress(ValueError, KeyError, TypeError, AttributeError):  # A line may be half written.
            logged = json.loads(line)
            for name, value in logged["data"].items():
                if isinstance(value, int | float):
                    metrics[name][int(logged["step"])] = value
    return dict(metrics)


def summary(history: History, model: Path) -> Iterator[str]:
    """Of all of the run's steps, also those before a resume."""
    for label, series in history.validation().items():
        ends = (f"{figure(series[step])} at step {step}" for step in sorted({min(series), max(series)}))
        yield f"Validation, {label}: {' -> '.join(ends)}"
    seconds = history.seconds_by_phase()
    if total := sum(seconds.values()):
        longest_first = sorted(seconds, key=lambda phase: -seconds[phase])
        shares = (f"{phase} {share:.0%}" for phase in longest_first if (share := seconds[phase] / total) >= 0.005)
        yield f"{history.last_step} step(s) took {duration(total)}: {', '.join(shares)}."
    yield f"The trained model is in {model}"
    yield f"To see the run: tandem report {shlex.quote(str(history.folder))}"
