"""Follow prompts through a run, by the log of its groups."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from trainer.reporting.lines import line_of, rounded
from trainer.storage.group_log import GroupLog

MOVERS = 20
SPANS = 50


class Prompts:
    """The mean score of each prompt of one split, at each step that has scored it."""

    def __init__(self, folder: Path, split: str) -> None:
        self._log = GroupLog(folder)
        table = self._log.table(split, with_episodes=False)
        table = table.filter(pc.field("mean_score").is_valid() & ~pc.field("mean_score").is_nan())
        table = table.sort_by([("prompt_id", "ascending"), ("step", "ascending")])
        self._steps, self._scores = table["step"].to_numpy(), table["mean_score"].to_numpy()
        # Each prompt now has adjacent groups, and is known below by its place among the prompts.
        self._ids, self._starts, self._counts = np.unique(
            table["prompt_id"].to_numpy(), return_index=True, return_counts=True
        )
        self._rows = table["row"].to_numpy()[self._starts]
        self._environments = table["environment"].take(self._starts).to_pylist()
        self._by_row = np.argsort(self._rows, kind="stable")

    def movers(self) -> dict[str, Any]:
        """Return the prompts that `rose` and `fell` most, and how many were `seen_again`.

        The first half of a prompt's groups is compared with the last half.
        """
        ends = self._starts + self._counts
        totals = np.concatenate([[0], self._scores.cumsum(dtype=float)])
        half = np.maximum(self._counts // 2, 1)
        before = (totals[self._starts + half] - totals[self._starts]) / half
        after = (totals[ends] - totals[ends - half]) / half
        is_seen_again = self._steps[ends - 1] > self._steps[self._starts]
        change = np.where(is_seen_again, (after - before).round(6), 0)
        lists = {
            name: [place for place in np.argsort(-gain, kind="stable")[:MOVERS] if gain[place] > 0]
            for name, gain in (("rose", change), ("fell", -change))
        }
        texts = self._log.prompts(self._ids[lists["rose"] + lists["fell"]].tolist())

        def entry(place: int) -> dict[str, Any]:
            return self._course(place) | {
                "text": texts.get(int(self._ids[place]), ""),
                "means": rounded([before[place], after[place]]),
            }

        counts = {"seen_again": int(is_seen_again.sum()), "seen": len(self._ids)}
        counts |= {"risen": int((change > 0).sum()), "fallen": int((change < 0).sum())}
        return counts | {name: list(map(entry, places)) for name, places in lists.items()}

    def courses(self, environment: str, row: int) -> list[dict[str, Any]]:
        """Return the scores of a row: one course for each version of the data that it was in."""
        first, end = np.searchsorted(self._rows, [row, row + 1], sorter=self._by_row)
        places = self._by_row[first:end]
        return [self._course(one) for one in places if self._environments[one] == environment]

    def _course(self, place: int) -> dict[str, Any]:
        own = slice(self._starts[place], self._starts[place] + self._counts[place])
        steps, of_group = np.unique(self._steps[own], return_inverse=True)
        means = np.bincount(of_group, self._scores[own]) / np.bincount(of_group)
        return {
            "environment": self._environments[place],
            "row": int(self._rows[place]),
            "groups": int(self._counts[place]),
            "line": line_of(dict(zip(steps.tolist(), means.tolist(), strict=True)), SPANS),
        }
