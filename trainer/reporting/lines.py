"""Turn metrics into the points of a line, of which a long run has far fewer than it has steps."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from trainer.monitoring.history import BETWEEN_STEPS, History, Series

Line = dict[str, Any]
AXIS_POINTS = 500
TIMINGS = ("step", *(name for names in BETWEEN_STEPS.values() for name in names))


def line_of(series: Series, spans: int) -> Line:
    """Return the `steps` and `values` of a metric.

    A long one is cut into about `spans` spans. It keeps the extremes of each, so that no spike is
    lost, and their `means`, since the average of the extremes would be a wrong smooth curve.
    """
    steps, values = _arrays(series)
    starts = _span_starts(len(steps), spans)
    if len(starts) == len(steps):
        return _points(steps, values)
    padded = np.pad(values, (0, -len(values) % starts[1]), mode="edge").reshape(len(starts), -1)
    extremes = [starts + padded.argmin(axis=1), starts + padded.argmax(axis=1)]
    kept = np.unique(np.concatenate([[0, len(steps) - 1], *extremes]))
    means = _points(_span_means(steps, starts), _span_means(values, starts))
    return _points(steps[kept], values[kept]) | {"means": means}


def band_of(seeds: list[Series], spans: int) -> Line:
    """Return the mean of several runs with their `low` and `high`, at the steps that all have."""
    common = sorted(set.intersection(*map(set, seeds)))
    table = np.array([[series[step] for step in common] for series in seeds], dtype=float)
    is_finite = np.isfinite(table).all(axis=0)
    steps, table = np.array(common, dtype=int)[is_finite], table[:, is_finite]
    starts = _span_starts(len(steps), spans)
    line = _points(_span_means(steps, starts), _span_means(table.mean(axis=0), starts))
    return line | {
        "low": rounded(_span_means(table.min(axis=0), starts)),
        "high": rounded(_span_means(table.max(axis=0), starts)),
    }


def axes_of(run: History) -> dict[str, Line]:
    """Return the seconds and the tokens that a run had spent by each of its steps."""
    seconds: Counter[int] = Counter()
    for name in TIMINGS:
        seconds.update(run.own(f"timing_s/{name}"))
    return {
        "time": _running_total(dict(seconds), run.forked_at),
        "tokens": _running_total(run.own("perf/total_num_tokens"), run.forked_at),
    }


def rounded(values: Iterable[float]) -> list[float]:
    """Five digits are enough for a chart, and keep the page small."""
    return [float(f"{value:.5g}") for value in values]


def _running_total(series: Series, first_step: int) -> Line:
    steps, values = _arrays({first_step: 0} | series)
    kept = np.union1d(_span_starts(len(steps), AXIS_POINTS), [len(steps) - 1])
    return _points(steps[kept], values.cumsum()[kept])


def _arrays(series: Series) -> tuple[np.ndarray, np.ndarray]:
    steps = np.fromiter(series, dtype=int, count=len(series))
    values = np.fromiter(series.values(), dtype=float, count=len(series))
    order = np.argsort(steps, kind="stable")
    order = order[np.isfinite(values[order])]
    return steps[order], values[order]


def _span_starts(length: int, spans: int) -> np.ndarray:
    return np.arange(0, length, max(1, length // spans))


def _span_means(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(values, starts) / np.diff(starts, append=len(values))


def _points(steps: np.ndarray, values: np.ndarray) -> Line:
    return {"steps": steps.round().astype(int).tolist(), "values": rounded(values.tolist())}
