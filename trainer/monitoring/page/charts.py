"""Build the report's charts as Plotly JSON."""

import html
import itertools
from collections.abc import Iterator
from typing import Any

from plotly.colors import qualitative

from trainer.console.headlines import ENTROPY, GAP, GRADIENT, KL, LENGTH, LOSS, REWARD, Headline
from trainer.monitoring.history import History, Series

Runs = dict[str, History]
"""The runs of a report, by name."""
Chart = dict[str, Any]
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
MARKED_POINTS = 40
# A long run has more steps than a screen has pixels, so a curve is reduced to about this many buckets.
BUCKETS = 500
TOKEN_LABELS = {
    "computed": "computed",
    "shared": "saved: a prompt computed once",
    "skipped": "saved: rows without gradient",
    "padding": "saved: no padding",
}


def colours(runs: Runs) -> dict[str, str]:
    """Return the colour of each run, which is the same in all charts."""
    return dict(zip(runs, itertools.cycle(qualitative.D3)))


def curves(runs: Runs) -> list[Chart]:
    """Return a line chart for validation and for each headline metric that any run has logged."""
    charts = [_headline(headline, runs) for headline in (REWARD, LOSS)]
    charts += [_validation(runs), *(_headline(headline, runs) for headline in (LENGTH, ENTROPY, KL, GAP, GRADIENT))]
    return [chart for chart in charts if chart["data"]]


def breakdowns(runs: Runs) -> list[Chart]:
    """Return the bar charts of where each run's time and tokens went."""
    seconds = {name: run.seconds_by_phase() for name, run in runs.items()}
    tokens = {
        name: {label: run.total(f"update_tokens/{kind}") for kind, label in TOKEN_LABELS.items()}
        for name, run in runs.items()
    }
    tokens_note = "tokens of the actor's update, against one padded batch"
    charts = [
        _stacked_bars("time by phase", "of all steps", seconds, "s", qualitative.Safe),
        _stacked_bars("work saved", tokens_note, tokens, "tokens", qualitative.Set2),
    ]
    return [chart for chart in charts if chart["data"]]


def _headline(headline: Headline, runs: Runs) -> Chart:
    chosen = {name: metric for name, run in runs.items() if (metric := headline.metric_among(run.metrics))}
    data = [_line(runs[name].metrics[metric], name, colours(runs)[name]) for name, metric in chosen.items()]
    return _curve(headline.label, ", ".join(dict.fromkeys(chosen.values())), data, has_legend=False)


def _validation(runs: Runs) -> Chart:
    lines = [(name, label, series) for name, run in runs.items() for label, series in run.validation().items()]
    dashes = dict(zip(dict.fromkeys(label for _, label, _ in lines), itertools.cycle(DASHES)))
    data = [
        _line(series, f"{name}: {label}" if len(runs) > 1 else label, colours(runs)[name], dashes[label])
        for name, label, series in lines
    ]
    return _curve("validation", ", ".join(dashes), data, has_legend=len(dashes) > 1)


def _curve(title: str, note: str, data: list[dict[str, Any]], has_legend: bool) -> Chart:
    layout = {"xaxis": {"title": {"text": "step", "standoff": 4}}, "showlegend": has_legend, "hovermode": "x unified"}
    return {"title": title, "note": note, "data": data, "layout": layout | {"legend": {"orientation": "h", "y": -0.3}}}


def _line(series: Series, name: str, colour: str, dash: str = "solid") -> dict[str, Any]:
    steps = list(_extremes(series))
    return {
        "type": "scatter",
        "name": _as_text(name),
        "x": steps,
        "y": [float(f"{series[step]:.5g}") for step in steps],
        "mode": "lines+markers" if len(steps) <= MARKED_POINTS else "lines",
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "marker": {"size": 4},
    }


def _extremes(series: Series) -> Iterator[int]:
    """Yield the first, lowest, highest and last step of each bucket of steps, so that no spike is lost."""
    steps = sorted(series)
    size = max(1, len(steps) // BUCKETS)
    for start in range(0, len(steps), size):
        bucket = steps[start : start + size]
        lowest, highest = min(bucket, key=series.__getitem__), max(bucket, key=series.__getitem__)
        yield from sorted({bucket[0], lowest, highest, bucket[-1]})


def _stacked_bars(title: str, note: str, amounts: dict[str, dict[str, float]], unit: str, palette: list[str]) -> Chart:
    amounts = {name: run_amounts for name, run_amounts in amounts.items() if sum(run_amounts.values())}
    parts = next(iter(amounts.values()), {})
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "y": list(map(_as_text, amounts)),
            "x": [run_amounts[part] / sum(run_amounts.values()) for run_amounts in amounts.values()],
            "customdata": [run_amounts[part] for run_amounts in amounts.values()],
            "texttemplate": "%{x:.0%}",
            "textposition": "inside",
            "hovertemplate": f"%{{customdata:,.0f}} {unit}, %{{x:.1%}}",
            "marker": {"color": colour},
        }
        for part, colour in zip(parts, itertools.cycle(palette))
        if any(run_amounts[part] for run_amounts in amounts.values())
    ]
    layout = {
        "barmode": "stack",
        "height": 90 + 34 * len(amounts),
        "xaxis": {"visible": False, "range": [0, 1]},
        "yaxis": {"type": "category", "autorange": "reversed", "automargin": True, "visible": len(amounts) > 1},
        "legend": {"orientation": "h", "traceorder": "normal", "y": 0, "yanchor": "top"},
        "uniformtext": {"mode": "hide", "minsize": 10},
    }
    return {"title": title, "note": note, "data": data, "layout": layout}


def _as_text(name: str) -> str:
    """Escape a name, since Plotly interprets some HTML tags in it, including links."""
    return html.escape(name, quote=False)
