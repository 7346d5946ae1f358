"""The rollout budget: which prompts get a group, and how far a group grows while its responses all
score the same.

Both follow from one estimate. After k responses with one score, the next differs with a chance of
about rate / k. A rate of 1 means that every difficulty is equally common, and a rate near 0 that
prompts are either solved or hopeless. The run measures it, separately for low scores, for high
scores, and for prompts that had signal last time.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from config.schema import RolloutBudgetConfig
from rollout.batch import Array, Batch
from trainer.data.order import PromptOrder
from trainer.episodes.prompt_memory import PromptMemory
from trainer.monitoring.metrics import Metrics
from trainer.storage.budget_file import BudgetState, never_solved

# The run's own averages rest on about this many of its latest groups, or two batches if that is
# more.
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


@dataclass(frozen=True)
class _Draw:
    """How a group came about, which the estimate of the mean score must undo."""

    probability: float = 1.0
    expected_score: float = 0.0
    first_size: int = 2


class RolloutBudget:
    """The policy that decides how many responses each prompt gets.

    Every group that is trained on has `full_size`.
    """

    def __init__(
        self, config: RolloutBudgetConfig, full_size: int, batch_size: int, rows: int, seed: int
    ) -> None:
        self._config, self._full_size, self._seed = config, full_size, seed
        self._memory = PromptMemory.empty(rows, config.half_life_steps)
        self._sums = np.zeros_like(PRIOR)
        self._decay = 1 - 1 / max(RECENT_GROUPS, 2 * batch_size)
        self._small_size = min(full_size, config.first_samples or max(2, math.ceil(full_size / 4)))
        self._draws: dict[int, _Draw] = {}
        self._counts: Counter[str] = Counter()
        self._scores: list[float] = []
        """For each prompt that the step has passed, an unbiased estimate of its score."""

    def state(self) -> BudgetState:
        return BudgetState(self._memory.rows.copy(), self._sums.copy())

    def restore(self, state: BudgetState) -> None:
        self._memory.rows, self._sums = state.rows.copy(), state.sums.copy()

    @property
    def signal_share(self) -> float:
        """The chance that a new group ends up with signal."""
        return max(self._average(SIGNAL_SHARE), 1 / MOST_PROMPTS_PER_GROUP)

    @property
    def first_size(self) -> int:
        return self._full_size if self.signal_share >= MOSTLY_SIGNAL else self._small_size

    def draw(self, order: PromptOrder, count: int, step: int) -> dict[int, int]:
        """Take prompts in their order until `count` are worth a group, and return the row of each
        by its group id."""
        drawn: dict[int, int] = {}
        while len(drawn) < count:
            for group_id, row in order.take(count - len(drawn)).items():
                past = self._memory.recall(row, step)
                probability = 1.0
                # A user's sampler has the last word.
                if past and not past.had_signal and not order.sampler:
                    probability = self._draw_probability(past.score, past.alike)
                if (
                    probability == 1
                    or np.random.default_rng([self._seed, group_id]).random() < probability
                ):
                    drawn[group_id] = row
                    self._draws[group_id] = _Draw(
                        probability, past.score if past else 0, self.first_size
                    )
                elif past:
                    self._counts["skipped"] += 1
                    self._scores.append(past.score)
        return drawn

    def growth(self, group: Batch, compared: Array, step: int) -> tuple[int, float]:
        """Return the next size of a group without signal, which may be its present one, and the
        chance of signal then.

        If it finds signal, its responses so far are of use, and a search among new prompts is
        saved.
        """
        size, scores = len(group), _known(compared)
        larger = min(2 * size, self._full_size)
        if not len(scores):
            return size, 0.0
        kind, alike = self._evidence(group, scores, step)
        chance = self._chance(kind, alike + len(scores), larger - size)
        pays = chance * (size + self._average(WASTED_PER_SIGNAL)) > (1 - chance) * (larger - size)
        return (larger, chance) if pays else (size, 0.0)

    def discard(self, group_id: int) -> None:
        """Forget a group that has left the buffer before it was scored."""
        self._draws.pop(group_id, None)

    def conclude(self, group: Batch, compared: Array, step: int) -> None:
        """Learn from a group that has left the buffer.

        `compared` holds the values that tell whether it has signal.
        """
        [(group_id, prompt)] = group.prompts.items()
        draw = self._draws.pop(group_id, _Draw())
        self._counts.update(responses=len(group), tokens=int(group.sampled.sum()), groups=1)
        if not len(scores := _known(compared)):
            return
        # Only the first responses were sampled whatever they scored. A rare draw stands for those
        # that were skipped.
        if len(first := _known(group.scores[: draw.first_size])):
            self._scores.append(
                draw.expected_score + (first.mean() - draw.expected_score) / draw.probability
            )
        kind, alike = self._evidence(group, scores, step)
        differs = scores != scores[0]
        has_signal, run = differs.any(), differs.argmax() + 0.5 if differs.any() else len(scores)
        self._sums *= self._decay
        self._sums[kind] += has_signal, math.log((alike + run) / (alike + 1))
        self._sums[SIGNAL_SHARE] += has_signal, 1
        self._sums[WASTED_PER_SIGNAL] += 0 if has_signal else len(group), has_signal
        self._sums[MEAN_SCORE] += scores.mean(), 1
        self._memory.record(prompt.row, step, scores)

    def end_step(self) -> Metrics:
        """Return the metrics of the prompts that have been passed since the last call."""
        counts, scores, self._counts, self._scores = self._counts, self._scores, Counter(), []
        unsampled = self._full_size * (counts["groups"] + counts["skipped"]) - counts["responses"]
        metrics: Metrics = {
            "rollout_budget/generated_tokens": counts["tokens"],
            "rollout_budget/saved_tokens": round(
                unsampled * counts["tokens"] / max(1, counts["responses"])
            ),
            "rollout_budget/drawn_prompts": counts["groups"],
            "rollout_budget/skipped_prompts": counts["skipped"],
            "rollout_budget/never_solved": len(never_solved(self._memory.rows, self._full_size)),
        }
        return metrics | ({"critic/score/mean": float(np.mean(scores))} if scores else {})

    def _average(self, name: int) -> float:
        numerator, denominator = self._sums[name] + PRIOR[name]
        return float(numerator / denominator)

    def _kind(self, score: float) -> int:
        return HIGH if score > self._average(MEAN_SCORE) else LOW

    def _evidence(self, group: Batch, scores: Array, step: int) -> tuple[int, float]:
        """Return the kind of a group's prompt, and how many earlier responses had its first
        score."""
        [row] = (prompt.row for prompt in group.prompts.values())
        past = self._memory.recall(row, step)
        kind = HAD_SIGNAL if past and past.had_signal else self._kind(scores[0])
        return kind, self._memory.alike_before(row, step, scores[0])

    def _chance(self, kind: int, alike: float, more: int) -> float:
        """Return the chance that one of `more` responses differs from the `alike` before them."""
        return 1 - (alike / (alike + more)) ** self._average(kind)

    def _draw_probability(self, score: float, alike: float) -> float:
        """Compare a row's chance of signal with that of a row of which nothing is known.

        The square makes it rare.
        """
        kind, more = self._kind(score), self._full_size - 1
        relative = self._chance(kind, 1 + alike, more) / self._chance(kind, 1, more)
        return max(self._config.min_draw_probability, relative**2)


def _known(scores: Array) -> Array:
    """Leave out the responses whose reward has failed."""
    return scores[~np.isnan(scores)]
