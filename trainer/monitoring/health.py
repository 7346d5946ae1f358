"""Warn about problems that spoil a run, and stop one that can no longer learn."""

import math
import re
import statistics
from collections import Counter

import numpy as np

from config.errors import StopError, one_line
from config.log import warn_once
from config.schema import Config
from rollout.batch import Batch
from rollout.groups import Groups
from trainer.monitoring.failure_rates import HIGH_RATE, FailureRate
from trainer.monitoring.meter import Meter

GAP = "rollout_corr/log_prob_abs_diff"
STALENESS = "training/off_policy/trajectory_staleness_worst/max"
NO_SIGNAL = re.compile("source/(.*)/no_signal_ratio", re.DOTALL)
SKIPPED_UPDATES = re.compile(r"(\w+)/skipped_updates")
STEPS_IN_A_ROW = 5
# The log-prob gap counts as grown at this multiple of its initial value, if it is also above
# rounding error.
GAP_GROWTH, GAP_FLOOR = 3, 0.02
MOST_FAILURES_IN_A_ROW = 1000
# A small source has few groups in a step, and some of those lack signal by chance.
FEWEST_GROUPS_WITHOUT_SIGNAL = 16


class Symptoms:
    """A count of the steps in a row with each symptom, which warns once about each."""

    def __init__(self) -> None:
        self.streaks: Counter[str] = Counter()

    def count(self, symptom: str, present: bool) -> None:
        self.streaks[symptom] = self.streaks[symptom] + 1 if present else 0

    def track(
        self, symptom: str, present: bool, warning: str, steps: float = STEPS_IN_A_ROW
    ) -> None:
        """Log the warning once the symptom has been present for that many steps in a row."""
        self.count(symptom, present)
        if self.streaks[symptom] >= steps:
            warn_once(symptom, "warning: %s", warning)


class HealthMonitor:
    """A monitor that watches each step for signs of a failing run."""

    def __init__(
        self, config: Config, explained_gap: float = math.inf, needs_signal: bool = True
    ) -> None:
        self._config = config
        self._needs_signal = needs_signal
        self._large_gap = explained_gap / 2
        self._failure_rates = [FailureRate(kind) for kind in HIGH_RATE]
        self._failed_in_a_row = 0.0
        self._groups_without_signal: Counter[str] = Counter()
        self._symptoms = Symptoms()
        self._has_learned: dict[str, bool] = {}
        """For each model that has had an update, whether any had a finite gradient."""
        self._first_gaps: list[float] = []

    def observe(self, episodes: Batch, meter: Meter) -> None:
        """Check one step's episodes and metrics."""
        if self._config.needs_engine:
            self._observe_sampling(episodes, meter)
            self._observe_failures(meter)
            if self._needs_signal:
                self._observe_signal(episodes, meter)
        for match in filter(None, map(SKIPPED_UPDATES.fullmatch, meter)):
            self._observe_update(match[1], meter)

    def require_learning(self, is_last_step: bool) -> None:
        """Raise `StopError` if gradients are not finite, or all episodes fail, step after step."""
        is_lasting = self._symptoms.streaks["all failed"] >= STEPS_IN_A_ROW
        if is_lasting and self._failed_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise StopError(
                f"Each of the last {self._failed_in_a_row:,.0f} episodes has failed, so the run "
                "learns nothing. The first causes are in the log. Mend them, or start from a model "
                "that sometimes finishes. To go on regardless, set reward.max_failure_ratio=1."
            )
        for role, has_learned in self._has_learned.items():
            steps = self._symptoms.streaks[f"{role} stuck"]
            if steps >= STEPS_IN_A_ROW or (is_last_step and not has_learned):
                raise StopError(
                    f"The {role}'s gradient was NaN or infinite in every update of the last "
                    f"{steps} step(s), so it learns nothing. Look for huge rewards or a fault in "
                    "the loss, or lower the learning rate."
                )

    def _observe_update(self, role: str, meter: Meter) -> None:
        norm = meter.get(f"{role}/grad_norm", meter.get("train/grad_norm", 0))  # The last is SFT's.
        self._symptoms.count(f"{role} stuck", not math.isfinite(norm))
        self._has_learned[role] = self._has_learned.get(role, False) or math.isfinite(norm)
        self._symptoms.track(
            role,
            meter[f"{role}/skipped_updates"] > 0,
            f"The {role} skipped an update, since its gradient was not finite; "
            f"{role}/skipped_updates counts them. If it recurs, lower the learning rate, or "
            "look for huge rewards.",
            steps=1,
        )

    def _observe_sampling(self, episodes: Batch, meter: Meter) -> None:
        config = self._config
        clip_ratio = meter["response_length/clip_ratio"]
        limit = f"data.max_response_length from {config.data.max_response_length}"
        if config.environments:
            limit = "data.max_response_length in the environments concerned"
        if meter.get("agent/replies_cut_by_max_tokens", 0) > clip_ratio * len(episodes) / 2:
            limit = "the max_tokens that the agent asks for"
        self._symptoms.track(
            "length",
            clip_ratio > 0.5 and not config.rollout.ignore_eos,
            f"Most responses are cut at the length limit: {clip_ratio:.0%} this step. Raise "
            f"{limit}, or check the chat template and the end-of-sequence ids.",
        )
        # The tokens of older weights differ from the trainer's for that reason alone.
        if (gap := meter.get(GAP)) is not None and not meter.get(STALENESS):
            self._first_gaps = [*self._first_gaps, gap][:STEPS_IN_A_ROW]
            initial_gap = statistics.median(self._first_gaps)
            cure = "Set algorithm.rollout_correction.rollout_is=token"
            if config.actor.policy_loss.centers_scores:
                cure = "Watch actor/pg_clipfrac, the share of tokens that the loss masks"
            self._symptoms.track(
                "first gap",
                self._first_gaps[0] > self._large_gap,
                f"The log-prob gap between sampler and trainer is large from the start: {gap:.3g}. "
                "The engine may compute long sequences in another way, or route tokens to other "
                f"experts. {cure}.",
                steps=1,
            )
            self._symptoms.track(
                "gap",
                gap > max(GAP_GROWTH * initial_gap, GAP_FLOOR),
                f"The log-prob gap between sampler and trainer has grown from {initial_gap:.3g} to "
                f"{gap:.3g}. {cure}, or lower the learning rate.",
            )

    def _observe_failures(self, meter: Meter) -> None:
        for rate in self._failure_rates:
            rate.observe(meter)
        failures = meter.get("reward/failures", 0)
        may_stop = self._config.reward.max_failure_ratio < 1
        have_all_failed = may_stop and failures == meter.get("reward/episodes")
        self._symptoms.count("all failed", have_all_failed)
        self._failed_in_a_row = self._failed_in_a_row + failures if have_all_failed else 0

    def _observe_signal(self, episodes: Batch, meter: Meter) -> None:
        self._symptoms.track(
            "signal",
            not _has_signal(episodes, self._config.widest.rollout.n),
            f"No group has had any reward signal for {STEPS_IN_A_ROW} steps: its responses all "
            f"score the same, {meter.get('critic/score/mean', 0):g} on average. Read some "
            "responses (`tandem report`), check the reward function on them, or use data that the "
            "model sometimes solves.",
        )
        for match in filter(None, map(NO_SIGNAL.fullmatch, meter)):
            name, source = match.group(0, 1)
            lacks_signal = meter[name] == 1
            groups = self._groups_without_signal[name] + int(meter[f"source/{source}/groups"])
            self._groups_without_signal[name] = groups if lacks_signal else 0
            self._symptoms.track(
                name,
                lacks_signal,
                f"The source {one_line(source)} has had no reward signal in its last {groups} "
                "groups: in each, all responses score the same. Read some (`tandem report`), and "
                "check its reward on them.",
                steps=STEPS_IN_A_ROW if groups >= FEWEST_GROUPS_WITHOUT_SIGNAL else math.inf,
            )


def _has_signal(episodes: Batch, group_size: int) -> bool:
    """Return whether scores differ within any group, or within a batch of single responses."""
    if group_size == 1:
        return len(np.unique(episodes.scores[~np.isnan(episodes.scores)])) > 1
    return bool(Groups(episodes).differ(episodes.scores).any())
