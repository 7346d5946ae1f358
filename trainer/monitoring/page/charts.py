"""Build the report's charts as Plotly JSON."""

import html
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from plotly.colors import qualitative

from config.schema import ACTOR
from config.schema.training import DEFAULT_MINI_BATCH_PROMPTS
from trainer.console.headlines import (
    ACCURACY,
    ENTROPY,
    GAP,
    GRADIENT,
    KL,
    LENGTH,
    LOSS,
    MARGIN,
    REWARD,
    Headline,
)
from trainer.monitoring.history import History, Series

Runs = dict[str, History]
"""The runs of a report, by name."""
Chart = dict[str, Any]
DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
MARKED_POINTS = 40
# A long run has more steps than a screen has pixels, so a curve is reduced to about this many
# buckets.
BUCKETS, BUCKETS_OF_ANY_METRIC = 500, 100
TOKEN_LABELS = {
    "computed": "computed",
    "shared": "saved: a prefix computed once",
    "padding": "saved: no padding",
    # These tokens were paid for in generation, and have taught nothing.
    "skipped": "sampled in vain: rows without signal",
}


def colours(runs: Runs) -> dict[str, str]:
    """Return the colour of each run, which is the same in all charts."""
    return dict(zip(runs, itertools.cycle(qualitative.D3)))


def curves(runs: Runs) -> list[Chart]:
    """Return a line chart for validation and for each headline metric that any run has logged."""
    charts = [
        *(_headline(headline, runs) for headline in (REWARD, LOSS, ACCURACY, MARGIN)),
        _several("validation", runs, History.validation),
        *(_headline(headline, runs) for headline in (LENGTH, ENTROPY, KL, GAP, GRADIENT)),
        _several("reward parts", runs, _reward_parts),
        _several("reward by source", runs, lambda run: _matching(run, r"source/(.+)/score/mean")),
        _several("judge's tokens", runs, lambda run: _matching(run, r"judge/(.+)_tokens")),
        _several("without signal", runs, _shares_without_signal),
    ]
    return [chart for chart in charts if chart["data"]]


def all_metrics(runs: Runs) -> dict[str, list[dict[str, Any]]]:
    """Return the lines of every metric, by name, for the reader to choose from.

    They have fewer points than a curve.
    """
    names = sorted({metric for run in runs.values() for metric in run.metrics})
    return {
        metric: [
            _line(run.metrics[metric], name, colours(runs)[name], buckets=BUCKETS_OF_ANY_METRIC)
            for name, run in runs.items()
            if metric in run.metrics
        ]
        for metric in names
    }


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
    chosen = {
        name: metric
        for name, run in runs.items()
        if (metric := headline.metric_among(run.metrics))
        and not _is_zero_by_construction(metric, run)
    }
    data = [
        _line(runs[name].metrics[metric], name, colours(runs)[name])
        for name, metric in chosen.items()
    ]
    return _curve(headline.label, ", ".join(dict.fromkeys(chosen.values())), data, has_legend=False)


def _is_zero_by_construction(metric: str, run: History) -> bool:
    """Return whether it is the KL to the step's old policy, in a run with one update a step."""
    if metric != "actor/ppo_kl":
        return False
    settings = run.settings
    prompts = settings[f"{ACTOR}.ppo_mini_batch_size"] or DEFAULT_MINI_BATCH_PROMPTS
    updates_once = (
        settings[f"{ACTOR}.ppo_epochs"] == 1 and settings["data.train_batch_size"] <= prompts
    )
    starts_from_engine = (
        settings["algorithm.rollout_correction.bypass_mode"]
        or settings[f"{ACTOR}.policy_loss.loss_mode"] == "score_centering"
    )
    is_own_baseline = updates_once and not starts_from_engine
    return is_own_baseline or not any(run.metrics[metric].values())


def _reward_parts(run: History) -> dict[str, Series]:
    """Return the reward's numeric fields that say more than the score does."""
    parts = _matching(run, r"reward/(.+)/mean")
    return {
        name: series
        for name, series in parts.items()
        if name != "score" and series != parts.get("score")
    }


def _shares_without_signal(run: History) -> dict[str, Series]:
    """Return the share of each source's groups that all scored the same, or else of all rows."""
    by_source = _matching(run, r"source/(.+)/no_signal_ratio")
    shares = by_source or {"all rows": run.metrics.get("actor/skipped_rows_ratio", {})}
    return shares if any(any(series.values()) for series in shares.values()) else {}


def _matching(run: History, pattern: str) -> dict[str, Series]:
    return {
        match[1]: series
        for name, series in run.metrics.items()
        if (match := re.fullmatch(pattern, name, re.DOTALL))
    }


def _several(title: str, runs: Runs, series_of: Callable[[History], dict[str, Series]]) -> Chart:
    """Draw several series of each run.

    They differ in their dashes or, if there is only one run, in colour.
    """
    lines = [
        (name, label, series)
        for name, run in runs.items()
        for label, series in series_of(run).items()
    ]
    labels = list(dict.fromkeys(label for _, label, _ in lines))
    data = []
    for name, label, series in lines:
        number = labels.index(label)
        if len(runs) > 1:
            data.append(
                _line(series, f"{name}: {label}", colours(runs)[name], DASHES[number % len(DASHES)])
            )
        else:
            data.append(_line(series, label, qualitative.D3[number % len(qualitative.D3)]))
    return _curve(title, ", ".join(labels), data, has_legend=len(labels) > 1)


def _curve(title: str, note: str, data: list[dict[str, Any]], has_legend: bool) -> Chart:
    layout = {
        "xaxis": {"title": {"text": "step", "standoff": 4}},
        "showlegend": has_legend,
        "hovermode": "x unified",
        "legend": {"orientation": "h", "y": -0.3},
    }
    return {"title": title, "note": note, "data": data, "layout": layout}


def _line(
    series: Series, name: str, colour: str, dash: str = "solid", buckets: int = BUCKETS
) -> dict[str, Any]:
    steps = list(_extremes(series, buckets))
    return {
        "type": "scatter",
        "name": _as_text(name),
        "x": steps,
        # Five digits are enough for a chart, and keep the page small.
        "y": [float(f"{series[step]:.5g}") for step in steps],
        "mode": "lines+markers" if len(steps) <= MARKED_POINTS else "lines",
        "line": {"color": colour, "dash": dash, "width": 1.5},
        "marker": {"size": 4},
    }


def _extremes(series: Series, buckets: int) -> Iterator[int]:
    """Yield the first, lowest, highest and last step of each bucket, so that no spike is lost."""
    steps = sorted(series)
    size = max(1, len(steps) // buckets)
    for start in range(0, len(steps), size):
        bucket = steps[start : start + size]
        lowest, highest = min(bucket, key=series.__getitem__), max(bucket, key=series.__getitem__)
        yield from sorted({bucket[0], lowest, highest, bucket[-1]})


def _stacked_bars(
    title: str, note: str, amounts: dict[str, dict[str, float]], unit: str, palette: list[str]
) -> Chart:
    amounts = {
        name: run_amounts for name, run_amounts in amounts.items() if sum(run_amounts.values())
    }
    parts = next(iter(amounts.values()), {})
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": part,
            "y": list(map(_as_text, amounts)),
            "x": [
                run_amounts[part] / sum(run_amounts.values()) for run_amounts in amounts.values()
            ],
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
        "yaxis": {
            "type": "category",
            "autorange": "reversed",
            "automargin": True,
            "visible": len(amounts) > 1,
        },
        "legend": {"orientation": "h", "traceorder": "normal", "y": 0, "yanchor": "top"},
        "uniformtext": {"mode": "hide", "minsize": 10},
    }
    return {"title": title, "note": note, "data": data, "layout": layout}


def _as_text(name: str) -> str:
    """Escape a name, since Plotly interprets some HTML tags in it, including links."""
    return html.escape(name, quote=False)
