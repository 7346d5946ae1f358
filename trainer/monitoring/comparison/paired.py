"""Compare two evaluations on the prompts that they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from config.key_patterns import matches
from config.schema import MODEL, ROLLOUT
from config.schema.environments import split_key
from trainer.monitoring.comparison.differences import Differences
from trainer.monitoring.comparison.evaluations import BY_HASH, BY_INPUT, Evaluation
from trainer.monitoring.comparison.interval import Difference, paired_difference
from trainer.monitoring.comparison.matching import Matches, Prompt, way_to_match

MOST_SHOWN = 25
ALL = "all together"
SAMPLING_KEYS = [
    f"{ROLLOUT}.{{val_kwargs.*,ignore_eos,max_model_len,quantization,multi_turn.*,agent.*}}",
    "data.{max_response_length,max_prompt_length,truncation,system_prompt,apply_chat_template*}",
    f"{MODEL}.custom_chat_template",
]
Pair = tuple[Prompt, Prompt]


class Measure(NamedTuple):
    """A mean over the shared prompts on each side, and their difference."""

    before: float
    after: float
    difference: Difference


@dataclass(frozen=True)
class SourceComparison:
    """The outcome for one data source or environment."""

    matches: Matches
    accuracy: Measure | None
    score: Measure | None
    """It is left out where it would only repeat the accuracy."""
    rose: list[Pair]
    fell: list[Pair]
    """The prompts that have changed, those that changed most first."""

    @staticmethod
    def of(found: Matches) -> "SourceComparison":
        by_rise = sorted(found.pairs, key=_change, reverse=True)
        return SourceComparison(
            found,
            _measure([(old.accuracy, new.accuracy) for old, new in found.pairs], largest=1),
            _score_measure(found.pairs),
            [pair for pair in by_rise if _change(pair) > (0, 0)],
            [pair for pair in reversed(by_rise) if _change(pair) < (0, 0)],
        )


@dataclass(frozen=True)
class PairedComparison:
    """How one evaluation differs from the first."""

    before: str
    after: str
    sources: dict[str, SourceComparison]
    total: SourceComparison | None
    """All shared prompts together, if several sources have some."""
    warnings: list[str]

    @staticmethod
    def of(evaluations: dict[str, Evaluation]) -> "PairedComparison":
        """Compare the second of two evaluations with the first."""
        (before, old), (after, new) = evaluations.items()
        found = _matches_by_source(old, new)
        pairs = [pair for own in found.values() for pair in own.pairs]
        pooled = Matches(
            pairs,
            sum(own.only_before for own in found.values()),
            sum(own.only_after for own in found.values()),
        )
        has_several = sum(bool(own.pairs) for own in found.values()) > 1
        return PairedComparison(
            before,
            after,
            {source: SourceComparison.of(own) for source, own in found.items()},
            SourceComparison.of(pooled) if has_several else None,
            [*_set_up_warnings(evaluations), *_prompt_warnings(evaluations, pooled)],
        )

    def rows(self) -> list[tuple[str, SourceComparison]]:
        return [*self.sources.items(), *([(ALL, self.total)] if self.total else [])]

    def verdict(self, difference: Difference) -> str:
        better = {1: self.after, -1: self.before}.get(difference.sign)
        return f"{better} is better" if better else "no clear difference"


def _matches_by_source(old: Evaluation, new: Evaluation) -> dict[str, Matches]:
    if len(old.rows) == len(new.rows) == 1:  # The only source may have been renamed.
        name = " -> ".join(old.rows | new.rows)
        return {name: Matches.of(*old.rows.values(), *new.rows.values())}
    return {
        source: Matches.of(old.rows.get(source, []), new.rows.get(source, []))
        for source in old.rows | new.rows
    }


def _change(pair: Pair) -> tuple[float, float]:
    old, new = pair
    in_score = 0 if old.score is None or new.score is None else new.score - old.score
    return round(new.accuracy - old.accuracy, 9), round(in_score, 9)


def _measure(values: list[tuple[float, float]], largest: float) -> Measure | None:
    if not values:
        return None
    before, after = zip(*values, strict=True)
    difference = paired_difference([new - old for old, new in values], largest)
    return Measure(fmean(before), fmean(after), difference)


def _score_measure(pairs: list[Pair]) -> Measure | None:
    prompts = [prompt for pair in pairs for prompt in pair]
    scores = {score for prompt in prompts for row in prompt.rows for score in row.scores}
    if len(scores) < 2 or all(prompt.score in (prompt.accuracy, None) for prompt in prompts):
        return None
    values = [
        (old.score, new.score)
        for old, new in pairs
        if old.score is not None and new.score is not None
    ]
    return _measure(values, largest=max(scores) - min(scores))


def _set_up_warnings(evaluations: dict[str, Evaluation]) -> Iterator[str]:
    old, new = evaluations.values()
    differences = Differences.between({name: one.subject for name, one in evaluations.items()})

    def changed(patterns: list[str]) -> list[str]:
        return [
            f"{key}: {' -> '.join(f'{value:.60}' for value in values)}"
            for key, values in differences.settings.items()
            if matches(split_key(key)[1], patterns)
        ]

    if sampling := changed(SAMPLING_KEYS):
        yield f"They were sampled differently ({'; '.join(sampling)})."
    scoring = changed(["reward.*"])
    if old.right_from != new.right_from:
        scoring.append(f"--right-from: {old.right_from:g} -> {new.right_from:g}")
    if scoring:
        yield f"They were scored differently ({'; '.join(scoring)})."
    if roles := [file.role for change in differences.code for file in change.files]:
        yield f"Their code differs ({', '.join(roles[:3])}), so their scores may not be comparable."
    if not (old.subject.starts and new.subject.starts):
        yield "Their code was not recorded, so the report cannot tell if the reward was the same."
    for name, evaluation in evaluations.items():
        if failed := sum(own["failed_samples"] for own in evaluation.results.values()):
            yield f"{failed:,} sample(s) of {name} have failed, and count as wrong."


def _prompt_warnings(evaluations: dict[str, Evaluation], found: Matches) -> Iterator[str]:
    before, after = evaluations
    way = way_to_match([rows[0] for one in evaluations.values() for rows in one.rows.values()])
    if found.only_before or found.only_after:
        cause = " In this format, another chat template makes another prompt." * (way == BY_INPUT)
        yield (
            f"{found.only_before:,} prompt(s) are only in {before}, and {found.only_after:,} only "
            f"in {after}. They are left out.{cause}"
        )
    if relabelled := sum(old.rows[0].truth != new.rows[0].truth for old, new in found.pairs):
        yield f"{relabelled:,} shared prompt(s) have another ground truth."
    if repeated := sum(len(old.rows) > 1 or len(new.rows) > 1 for old, new in found.pairs):
        unseen = "" if way == BY_HASH else " In this format, images do not tell prompts apart."
        yield f"{repeated:,} prompt(s) stand in several rows, and each counts once.{unseen}"
