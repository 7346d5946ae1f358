"""Divide each run's time and tokens into the parts of a stacked bar."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from trainer.console.headlines import format_duration
from trainer.monitoring.history import History

COLOURS = (
    *("#8fb8ee", "#f2a9a2", "#f5d489", "#b5a3e3", "#7ccba5"),
    *("#e6a8d3", "#86d0dc", "#d5b893", "#ccd2db"),
)
TOKEN_LABELS = {
    "computed": "computed",
    "shared": "saved: a prefix computed once",
    "padding": "saved: no padding",
    # These tokens were paid for in generation, and have taught nothing.
    "skipped": "sampled in vain: rows without signal",
}


class Part(NamedTuple):
    name: str
    share: float
    amount: str


@dataclass(frozen=True)
class Breakdown:
    """A chart with one stacked bar for each run."""

    title: str
    note: str
    bars: dict[str, list[Part]]
    colours: dict[str, str]
    """The colour of each part that any bar has."""


def breakdowns(runs: dict[str, History]) -> list[Breakdown]:
    """Return where each run's time and tokens went."""
    seconds = {name: run.seconds_by_phase() for name, run in runs.items()}
    tokens = {
        name: {label: run.total(f"update_tokens/{kind}") for kind, label in TOKEN_LABELS.items()}
        for name, run in runs.items()
    }
    tokens_note = "tokens of the actor's update, against one padded batch"
    charts = [
        _breakdown("Time by phase", "of all steps", seconds, format_duration),
        _breakdown("Work saved", tokens_note, tokens, "{:,.0f} tokens".format),
    ]
    return [chart for chart in charts if chart.bars]


def _breakdown(
    title: str, note: str, amounts: dict[str, dict[str, float]], show: Callable[[float], str]
) -> Breakdown:
    bars = {
        run: [Part(name, amount / total, show(amount)) for name, amount in own.items() if amount]
        for run, own in amounts.items()
        if (total := sum(own.values()))
    }
    used = {part.name for parts in bars.values() for part in parts}
    colours = zip(next(iter(amounts.values()), {}), itertools.cycle(COLOURS))
    return Breakdown(title, note, bars, {name: colour for name, colour in colours if name in used})
