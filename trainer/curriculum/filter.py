"""DAPO's dynamic sampling: groups whose responses all score the same are replaced by new ones."""

import math
from collections import Counter
from collections.abc import Collection

import numpy as np

from config.errors import StopError, UserError
from config.log import log
from config.schema import AlgorithmConfig, Mode
from rollout.batch import Array, Batch, as_numbers
from trainer.curriculum.base import Curriculum, Demand, Group, State, Verdict, known
from trainer.data.prompts import PromptSet
from trainer.monitoring.metrics import Metrics

SCORE_METRICS = (None, "seq_reward", "seq_final_reward")
# Sampling gives up once this many prompts in a row, or all that there are, have had no signal.
MAX_PROMPTS_WITHOUT_SIGNAL = 1000


class Filter(Curriculum):
    """The curriculum that drops groups without signal, until a step should stop looking."""

    def __init__(
        self,
        inner: Curriculum,
        config: AlgorithmConfig,
        mode: Mode,
        group_size: int,
        rows: PromptSet,
    ) -> None:
        self.inner = inner
        self._config = config
        self._mode = mode
        self._most_without_signal = group_size * min(MAX_PROMPTS_WITHOUT_SIGNAL, len(rows))
        self._membership = rows.membership
        self._counts: Counter[str] = Counter()
        """The step's judged and dropped groups, and its responses since the last signal."""
        self._latest_scores = np.zeros(0)

    def wanted(self, demand: Demand) -> int:
        if self.has_given_up:
            return 0
        if not self._mode.in_rounds:
            return self.inner.wanted(demand)
        kept = sum(group.state is State.SCORED for group in demand.held)
        in_this_round = len(demand.held) - kept
        is_short = kept < self._mode.size_of(demand.step)
        return max(0, self._mode.round_size - in_this_round) if is_short else 0

    def judge(self, groups: list[Group], held: Collection[Group], step: int) -> Verdict:
        dropped = [group for group in groups if not self.has_signal(group)]
        responses = sum(group.size for group in dropped)
        self._counts.update(judged=len(groups), dropped=len(dropped), without_signal=responses)
        if len(dropped) < len(groups):
            self._counts["without_signal"] = 0
        if groups:
            self._latest_scores = known(np.concatenate([one.scored.scores for one in groups]))
        return Verdict(dropped, grown={})

    def end_step(self, batch: Batch, surplus: int, step: int) -> Metrics:
        """Warn if the step has too few groups with signal. A run of one stops if it has none."""
        judged = self._counts["judged"]
        dropped = self._counts["dropped"]
        self._counts.clear()
        rounds = math.ceil(judged / self._mode.round_size)
        if not (len(batch) or self._membership.name):
            scores = self._latest_scores
            lately = f", lately {scores.mean():g} on average" if len(scores) else ""
            raise StopError(
                f"{self._config.filter_key}: no group has any signal. In each of {judged} prompts "
                f"all responses scored the same{lately}. Check the reward function and the "
                "responses' length, or use data that the model sometimes solves."
            )
        if len(batch.prompts) < (size := self._mode.size_of(step)):
            warning = (
                f"{self._config.filter_key}: {rounds} round(s) gave only {len(batch.prompts)} of "
                f"{size} prompts with signal; this step trains on those."
            )
            log.warning("%s", self._membership.about(warning))
        return self.inner.end_step(batch, surplus, step) | {
            "train/num_gen_batches": rounds,
            "train/filtered_groups_ratio": dropped / max(judged, 1),
            "training/filter_groups/evicted_samples": dropped,
            "training/filter_groups/surplus_samples": surplus,
        }

    @property
    def has_given_up(self) -> bool:
        rounds = self._counts["judged"] // self._mode.round_size
        is_last_round = 0 < self._config.filter_groups.max_num_gen_batches <= rounds
        return is_last_round or self._counts["without_signal"] >= self._most_without_signal

    def has_signal(self, group: Group) -> bool:
        return len(set(self.compared(group))) > 1

    def compared(self, group: Group) -> Array:
        """Return the values that are compared within a group, without those of failed rewards."""
        metric = self._config.filter_groups.metric
        fields = group.scored.extras
        if metric in SCORE_METRICS:
            return known(group.scored.scores)
        if metric in fields:
            return known(as_numbers(fields[metric]))
        # An episode that is left out has no fields.
        if all(score is None for score in fields["score"]):
            return np.zeros(0)
        raise UserError(
            f"algorithm.filter_groups.metric: the reward function returns no {metric}. It has: "
            f"{', '.join(fields)}."
        )
