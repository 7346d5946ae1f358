"""The data of a report, in parts that the page loads by key.

A key is a list such as ["outline", run, split, step]. The server makes a part when the page asks
for it, and the single file holds a bounded choice of the same parts.
"""

import os
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from trainer.monitoring.comparison.compare import Comparison
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.reporting.charts import Charts
from trainer.reporting.episodes import SPLITS, Episode, details_of, outline_of
from trainer.reporting.lines import axes_of
from trainer.reporting.prompts import Prompts
from trainer.storage.run_folder import RECORD

Key = list[Any]


class Contents:
    """What a report shows of its runs at one moment."""

    def __init__(self, comparison: Comparison, version: str = "") -> None:
        self.comparison, self.version = comparison, version
        self.charts = Charts(comparison.runs, comparison.curves)
        # A run's name changes when a sweep gets a new job, so a URL holds its folder.
        folders = [run.folder for run in comparison.runs.values()]
        common = os.path.commonpath([folder.parent for folder in folders] or [Path()])
        self.folders = {str(folder.relative_to(common)): folder for folder in folders}
        self._prompts = cache(Prompts)
        self._episodes = lru_cache(maxsize=1)(_read_episodes)

    def part(self, key: Key) -> Any:
        """Return a part as JSON data, or None if the key names none."""
        match key:
            case ["overview"]:
                return self._overview()
            case ["metric", str(name)]:
                return self.charts.of_metric(name)
            case [str(kind), str(run), str(split), *rest] if run in self.folders:
                return self._of_run(kind, self.folders[run], split, rest)
        return None

    def _of_run(self, kind: str, folder: Path, split: str, rest: Key) -> Any:
        if split not in SPLITS:
            return None
        match kind, rest:
            case "outline", [int(step)]:
                return outline_of(self._episodes(folder, split, step))
            case "details", [int(step)]:
                return details_of(self._episodes(folder, split, step))
            case "movers", []:
                return self._prompts(folder, split).movers()
            case "prompt", [str(environment), int(row)]:
                return self._prompts(folder, split).courses(environment, row)
        return None

    def _overview(self) -> dict[str, Any]:
        colours = self.charts.colours()
        runs = [
            {"id": key, "name": name, "colour": colours[name], "axes": axes_of(run)}
            | {"drops_groups": run.drops_groups}
            | _stored_steps(run.folder)
            for key, (name, run) in zip(self.folders, self.comparison.runs.items(), strict=True)
        ]
        return {
            "version": self.version,
            "curves": self.charts.main(),
            "metrics": self.charts.metric_names(),
            "runs": runs,
        }


def _read_episodes(folder: Path, split: str, step: int) -> list[Episode]:
    """Return a step's sample, or else its dump. The sample is far smaller, and has the tokens."""
    stored = StoredEpisodes(folder)
    return stored.read(step, split) or stored.read(step, split, with_dumps=True)


def _stored_steps(folder: Path) -> dict[str, Any]:
    """Return by split the steps that are `sampled`, and all that are `stored`, with the dumps."""
    stored, attempt = StoredEpisodes(folder), ""
    with suppress(OSError):
        # Each start writes run.json, and only a new start can replace a step's episodes.
        attempt = str((folder / RECORD).stat().st_mtime_ns)
    return {
        "attempt": attempt,
        "sampled": {split: stored.steps(split) for split in SPLITS},
        "stored": {split: stored.steps(split, with_dumps=True) for split in SPLITS},
    }
