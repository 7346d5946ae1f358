"""Choose the report's curves, and give each line its name and colour."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from trainer.reporting.lines import Line, band_of, line_of

Chart = dict[str, Any]
COLOURS = (
    *("#2563c9", "#e8710a", "#18935a", "#d1344b", "#8a55c7"),
    *("#0e9fb3", "#a0671c", "#d356a6", "#6b7686", "#8f9a12"),
)
DASHES = ("", "6 3", "2 3", "8 3 2 3", "12 4", "12 3 2 3")
# A long run has more steps than a screen has pixels, so a line is reduced to this many spans.
SPANS, SPANS_OF_ANY_METRIC = 500, 100


@dataclass(frozen=True)
class Charts:
    """The line charts of some runs."""

    runs: dict[str, History]
    seeds: dict[str, list[str]]
    """For the label of each curve, the names of the runs that it stands for."""

    def colours(self) -> dict[str, str]:
        """Return the colour of each run, which is the same in all charts."""
        curves = zip(self.seeds.values(), itertools.cycle(COLOURS))
        return {name: colour for names, colour in curves for name in names}

    def main(self) -> list[Chart]:
        """Return a chart for validation and for each headline metric that any run has logged."""
        charts = [
            *map(self._headline, (REWARD, LOSS, ACCURACY, MARGIN)),
            self._chart("validation", History.validation) | {"is_validation": True},
            *map(self._headline, (LENGTH, ENTROPY, KL, GAP, GRADIENT)),
            self._chart("reward parts", _reward_parts),
            self._chart("reward by source", partial(_matching, pattern=r"source/(.+)/score/mean")),
            self._chart("judge's tokens", partial(_matching, pattern=r"judge/(.+)_tokens")),
            self._chart("groups without signal", _equal_groups, "share with equal rewards"),
            self._chart("responses without signal", _skipped_responses),
        ]
        return [chart for chart in charts if chart["lines"]]

    def metric_names(self) -> list[str]:
        return sorted({metric for run in self.runs.values() for metric in run.metrics})

    def of_metric(self, metric: str) -> Chart:
        """Return the chart of a metric that the reader has chosen."""
        series = {name: run.metrics.get(metric, {}) for name, run in self.runs.items()}
        return {
            "title": "",
            "note": metric,
            "lines": list(self._lines(series, SPANS_OF_ANY_METRIC)),
            "is_validation": metric.startswith(("val/", "val-")),
        }

    def _headline(self, headline: Headline) -> Chart:
        chosen = {
            name: metric
            for name, run in self.runs.items()
            if (metric := headline.metric_among(run.metrics))
            and not _is_zero_by_construction(metric, run)
        }
        series = {name: self.runs[name].metrics[metric] for name, metric in chosen.items()}
        note = ", ".join(dict.fromkeys(chosen.values()))
        return {"title": headline.label, "note": note, "lines": list(self._lines(series, SPANS))}

    def _chart(
        self, title: str, series_of: Callable[[History], dict[str, Series]], note: str = ""
    ) -> Chart:
        """Draw several series of each run, apart by their dashes or, for one run, by colour."""
        by_run = {name: series_of(run) for name, run in self.runs.items()}
        labels = list(dict.fromkeys(label for own in by_run.values() for label in own))
        lines, legend = [], []
        for label, dash, colour in zip(labels, itertools.cycle(DASHES), itertools.cycle(COLOURS)):
            style = {"dash": dash} if len(self.seeds) > 1 else {"colour": colour}
            legend.append({"name": label} | style)
            series = {name: own.get(label, {}) for name, own in by_run.items()}
            for line in self._lines(series, SPANS):
                name = f"{line['name']}: {label}" if len(self.runs) > 1 else label
                lines.append(line | style | {"name": name})
        if len(labels) == 1:
            return {
                "title": title,
                "note": f"{note}: {labels[0]}" if note else labels[0],
                "lines": lines,
            }
        return {"title": title, "note": note, "lines": lines, "legend": legend}

    def _lines(self, series: dict[str, Series], spans: int) -> Iterator[Line]:
        """Yield a line for each curve, from the series of each run."""
        colours = self.colours()
        for label, names in self.seeds.items():
            seeds = {name: series[name] for name in names if series.get(name)}
            for line in _lines_of_seeds(label if len(seeds) == len(names) else "", seeds, spans):
                if line["steps"]:
                    yield line | {"colour": colours[names[0]]}


def _lines_of_seeds(label: str, seeds: dict[str, Series], spans: int) -> Iterator[Line]:
    """Yield the seeds' band, and then what each has logged since the band's last step."""
    last = -1
    if len(seeds) > 1:
        band = band_of(list(seeds.values()), spans)
        yield band | {"name": label or ", ".join(seeds), "runs": list(seeds)}
        last = max(set.intersection(*map(set, seeds.values())), default=-1)
    for name, series in seeds.items():
        if max(series) > last:
            own = {step: series[step] for step in series if step >= last} if last > 0 else series
            yield line_of(own, spans) | {"name": name, "runs": [name], "is_thin": len(seeds) > 1}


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


def _equal_groups(run: History) -> dict[str, Series]:
    """Return the share of each source's groups that all scored the same."""
    shares = _matching(run, r"source/(.+)/no_signal_ratio")
    return shares if any(any(series.values()) for series in shares.values()) else {}


def _skipped_responses(run: History) -> dict[str, Series]:
    """Return the share of responses that taught nothing, unless the run says it by source."""
    series = run.metrics.get("actor/skipped_rows_ratio", {})
    is_shown = any(series.values()) and not _equal_groups(run)
    return {"share with zero advantage": series} if is_shown else {}


def _matching(run: History, pattern: str) -> dict[str, Series]:
    return {
        match[1]: series
        for name, series in run.metrics.items()
        if (match := re.fullmatch(pattern, name, re.DOTALL))
    }
