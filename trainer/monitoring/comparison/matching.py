"""Find the prompts that two evaluations share, by their content."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from trainer.monitoring.comparison.evaluations import BY_HASH, BY_INPUT, BY_MESSAGES, Row


@dataclass(frozen=True)
class Prompt:
    """All rows of one evaluation that ask the same. Some test sets repeat each of their rows."""

    rows: list[Row]

    @cached_property
    def right(self) -> list[bool]:
        return [is_right for row in self.rows for is_right in row.right]

    @cached_property
    def accuracy(self) -> float:
        return fmean(self.right)

    @cached_property
    def score(self) -> float | None:
        scores = [score for row in self.rows for score in row.scores]
        return fmean(scores) if scores else None

    @property
    def typical(self) -> Row:
        return min(self.rows, key=lambda row: abs(fmean(row.right) - self.accuracy))


@dataclass(frozen=True)
class Matches:
    """The prompts of one source in two evaluations."""

    pairs: list[tuple[Prompt, Prompt]]
    only_before: int
    only_after: int

    @staticmethod
    def of(before: list[Row], after: list[Row]) -> "Matches":
        way = way_to_match([*before[:1], *after[:1]])
        old, new = _prompts(before, way), _prompts(after, way)
        # A prompt that each side has once is the same, even with a corrected label or a new index.
        old_counts, new_counts = (Counter(asked for asked, _ in side) for side in (old, new))
        single = {asked: prompt for (asked, _), prompt in new.items() if new_counts[asked] == 1}
        pairs = []
        for key, prompt in old.items():
            asked = key[0]
            if key in new:
                pairs.append((prompt, new[key]))
            elif old_counts[asked] == 1 and asked in single:
                pairs.append((prompt, single[asked]))
        return Matches(pairs, len(old) - len(pairs), len(new) - len(pairs))


def way_to_match(rows: list[Row]) -> str:
    """Return the best way to recognise a prompt that all these rows allow."""
    ways = (BY_HASH, BY_MESSAGES, BY_INPUT)
    return next(way for way in ways if all(way in row.identities for row in rows))


def _prompts(rows: list[Row], way: str) -> dict[tuple[Hashable, Hashable], Prompt]:
    groups = defaultdict(list)
    for row in rows:
        # Without a ground truth, tasks may share their prompt and differ in their other fields.
        rest = row.truth or (row.row_hash if way == BY_HASH else None)
        groups[row.identities[way], rest].append(row)
    return {key: Prompt(own) for key, own in groups.items()}
