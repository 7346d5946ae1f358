"""What a finished run says last."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from trainer.headlines import duration, figure
from trainer.history import History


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
