"""The rollout budget: which prompts get a group, and how far a group without signal grows.

Both follow from one estimate. After k responses with one score, the next differs with a chance of
about rate / k. A rate of 1 means that every difficulty is equally common, and a rate near 0 that
prompts are either solved or hopeless. The run measures it, separately for low scores, for high
scores, and for prompts that had signal last time.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from config.schema import Mode, RolloutBudgetConfig
from rollout.batch import Array, Batch
from trainer.curriculum.base import Curriculum, Demand, Group, Verdict, known
from trainer.curriculum.filter import Filter
from trainer.curriculum.prompt_memory import ROW, PromptMemory, Recollection
from trainer.monitoring.metrics import Metrics
from trainer.storage.budget_file import BudgetState, never_solved

# The run's own averages rest on about this many of its latest groups, or on two batches if more.
RECENT_GROUPS = 200
# Where at least this share of groups has signal, starting small would save few tokens and cost
# another round.
MOSTLY_SIGNAL = 0.8
# A round draws at most this many prompts for each one that the batch lacks.
MOST_PROMPTS_PER_GROUP = 16
LOW, HIGH, HAD_SIGNAL = range(3)
# Each of these rows of `BudgetState.sums` is a fraction. The rates come first.
SIGNAL_SHARE, WASTED_PER_SIGNAL, MEAN_SCORE = range(3, 6)
# Before any group has ended, every difficulty counts as equally common, and every group as having
# signal.
PRIOR = np.array([[1, 1], [1, 1], [1, 1], [0.5, 0.5], [0, 0.5], [0, 1e-6]])


class _Origin(NamedTuple):
    """How a group came about, which the estimate of the mean score must undo."""

    probability: float = 1.0
    expected_score: float = 0.0
    first_size: int = 2


def fresh_state(rows: int) -> BudgetState:
    return BudgetState(np.zeros(rows, ROW), np.zeros_like(PRIOR))


class RolloutBudget(Curriculum):
    """The curriculum that decides how many responses each prompt gets.

    A group that does not grow goes on to the filter. Every group that is trained on is full.
    """

    inner: Filter

    def __init__(
        self,
        inner: Filter,
        config: RolloutBudgetConfig,
        mode: Mode,
        group_size: int,
        seed: int,
        state: BudgetState,
    ) -> None:
        self.inner = inner
        self._config = config
        self._mode = mode
        self._full_size = group_size
        self._seed = seed
        self._sums = state.sums.copy()
        self._memory = PromptMemory(state.rows.copy(), config.half_life_steps)
        self._chances: WeakKeyDictionary[Group, float] = WeakKeyDictionary()
        """For each group that is growing without signal, how likely it is to find some."""
        self._counts: Counter[str] = Counter()
        self._scores: list[float] = []
        """For each prompt that the step has passed, an unbiased estimate of its score."""

    def wanted(self, demand: Demand) -> int:
        """Size a round so that it should give the groups with signal that the step lacks."""
        if not self._mode.in_rounds or self.inner.has_given_up:
            return self.inner.wanted(demand)
        expected = sum(self._chances.get(group, 1) for group in demand.held)
        missing = max(0, self._mode.size_of(demand.step) - expected)
        share = self._signal_share()
        # A few more than expected cost less than another round.
        spare = (1 - share) * math.sqrt(missing) / 2
        return round((missing + spare) / share)

    def draw(self, count: int, step: int) -> list[Group]:
        """Draw prompts in their order until `count` are worth a group."""
        size = self._first_size()
        drawn: list[Group] = []
        while len(drawn) < count:
            for turn in self.inner.draw(count - len(drawn), step):
                past = self._memory.recall(turn.row, step)
                probability = self._draw_probability(past)
                seed = [self._seed, turn.id]
                origin = _Origin(probability, past.score if past else 0, size)
                if probability < 1 and np.random.default_rng(seed).random() >= probability:
                    self._counts["skipped"] += 1
                    self._scores.append(origin.expected_score)
                else:
                    drawn.append(Group(turn.id, turn.row, size, step, origin))
        return drawn

    def judge(self, groups: list[Group], held: Collection[Group], step: int) -> Verdict:
        """Grow the small groups that have signal, or may get it, while the step needs them."""
        with_signal = set(filter(self.inner.has_signal, groups))
        small = [group for group in groups if group.size < self._full_size]
        complete = with_signal.difference(small)
        lacking = self._mode.size_of(step) - len(complete) - (len(held) - len(groups))
        if not self._mode.in_rounds:
            lacking = len(small)  # A later step can use all that this one does not.
        for group in groups:
            self._chances.pop(group, None)
        sure = [group for group in small if group in with_signal]
        grown = dict.fromkeys(sure[: max(0, lacking)], self._full_size)
        for group in small:
            is_needed = len(sure) < lacking and group not in with_signal
            if is_needed and (size := self._next_size(group, step)):
                grown[group] = size
        others = [group for group in groups if group not in grown]
        return Verdict(self.inner.judge(others, held, step).dropped, grown)

    def release(self, group: Group, step: int) -> None:
        self.inner.release(group, step)
        origin = group.note or _Origin()
        self._counts.update(responses=group.size, tokens=int(group.scored.sampled.sum()), groups=1)
        if not len(scores := self.inner.compared(group)):
            return
        # Only the first responses were sampled whatever they scored. A rare draw stands for those
        # that were skipped.
        if len(first := known(group.scored.scores[: origin.first_size])):
            surprise = first.mean() - origin.expected_score
            self._scores.append(origin.expected_score + surprise / origin.probability)
        self._update_averages(group, scores, step)
        self._memory.record(group.row, step, scores)

    def end_step(self, batch: Batch, surplus: int, step: int) -> Metrics:
        counts = self._counts
        unsampled = self._full_size * (counts["groups"] + counts["skipped"]) - counts["responses"]
        saved_tokens = unsampled * counts["tokens"] / max(1, counts["responses"])
        metrics = self.inner.end_step(batch, surplus, step) | {
            "rollout_budget/generated_tokens": counts["tokens"],
            "rollout_budget/saved_tokens": round(saved_tokens),
            "rollout_budget/drawn_prompts": counts["groups"],
            "rollout_budget/skipped_prompts": counts["skipped"],
            "rollout_budget/never_solved": len(never_solved(self._memory.rows, self._full_size)),
        }
        if len(batch):
            metrics["rollout_budget/trained_score"] = known(batch.scores).mean()
        # The batch's own score would hardly move, since every group in it has signal.
        if self._scores:
            metrics["critic/score/mean"] = float(np.mean(self._scores))
        counts.clear()
        self._scores.clear()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        state = BudgetState(self._memory.rows.copy(), self._sums.copy())
        return self.inner.state_dict() | {"budget": state}

    def _signal_share(self) -> float:
        """Return the chance that a new group ends up with signal."""
        return max(self._average(SIGNAL_SHARE), 1 / MOST_PROMPTS_PER_GROUP)

    def _first_size(self) -> int:
        if self._signal_share() >= MOSTLY_SIGNAL:
            return self._full_size
        return min(
            self._full_size, self._config.first_samples or max(2, math.ceil(self._full_size / 4))
        )

    def _draw_probability(self, past: Recollection | None) -> float:
        """Compare a row's chance of signal with that of a row of which nothing is known."""
        if not past or past.had_signal:
            return 1.0
        kind = self._kind(past.score)
        more = self._full_size - 1
        relative = self._chance(kind, 1 + past.alike, more) / self._chance(kind, 1, more)
        # The square makes a predictable row rare.
        return max(self._config.min_draw_probability, relative**2)

    def _next_size(self, group: Group, step: int) -> int | None:
        """Return the next size of a group without signal, or None if new prompts would pay more.

        If it finds signal, its responses so far are of use, and a search among new prompts is
        saved.
        """
        if not len(scores := self.inner.compared(group)):
            return None
        more = min(group.size, self._full_size - group.size)
        kind, alike = self._evidence(group, scores, step)
        chance = self._chance(kind, alike + len(scores), more)
        gain = group.size + self._average(WASTED_PER_SIGNAL)
        if chance * gain <= (1 - chance) * more:
            return None
        self._chances[group] = chance
        return group.size + more

    def _update_averages(self, group: Group, scores: Array, step: int) -> None:
        kind, alike = self._evidence(group, scores, step)
        differs = scores != scores[0]
        has_signal = differs.any()
        run = differs.argmax() + 0.5 if has_signal else len(scores)
        self._sums *= 1 - 1 / max(RECENT_GROUPS, 2 * self._mode.batch_size)
        self._sums[kind] += has_signal, math.log((alike + run) / (alike + 1))
        self._sums[SIGNAL_SHARE] += has_signal, 1
        self._sums[WASTED_PER_SIGNAL] += 0 if has_signal else group.size, has_signal
        self._sums[MEAN_SCORE] += scores.mean(), 1

    def _average(self, name: int) -> float:
        numerator, denominator = self._sums[name] + PRIOR[name]
        return float(numerator / denominator)

    def _kind(self, score: float) -> int:
        return HIGH if score > self._average(MEAN_SCORE) else LOW

    def _evidence(self, group: Group, scores: Array, step: int) -> tuple[int, float]:
        """Return the kind of a group's prompt, and how many past responses had its first score."""
        past = self._memory.recall(group.row, step)
        kind = HAD_SIGNAL if past and past.had_signal else self._kind(scores[0])
        return kind, self._memory.alike_before(group.row, step, scores[0])

    def _chance(self, kind: int, alike: float, more: int) -> float:
        """Return the chance that one of `more` responses differs from the `alike` before them."""
        return 1 - (alike / (alike + more)) ** self._average(kind)
