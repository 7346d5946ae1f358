"""Warn about problems that spoil a run, and stop one that can no longer learn."""

import math
import re
import statistics
from collections import Counter

import numpy as np

from config.errors import StopError, one_line
from config.log import log
from config.schema import DISTILLATION, Config
from rollout.batch import Batch
from rollout.groups import Groups
from trainer.monitoring.failure_rates import HIGH_RATE, FailureRate
from trainer.monitoring.meter import Meter

GAP = "rollout_corr/log_prob_abs_diff"
STALENESS = "training/off_policy/trajectory_staleness_worst/max"
NO_SIGNAL = re.compile("source/(.*)/no_signal_ratio", re.DOTALL)
STEPS_IN_A_ROW = 5
# The log-prob gap counts as grown at this multiple of its initial value, if it is also above
# rounding error.
GAP_GROWTH, GAP_FLOOR = 3, 0.02
MOST_FAILURES_IN_A_ROW = 1000
# A small source has few groups in a step, and some of those lack signal by chance.
FEWEST_GROUPS_WITHOUT_SIGNAL = 16


class HealthMonitor:
    """A monitor that watches each step for signs of a failing run, and warns once about each."""

    def __init__(self, config: Config, explained_gap: float = math.inf) -> None:
        self._config = config
        self._large_gap = explained_gap / 2
        self._failure_rates = [FailureRate(kind) for kind in HIGH_RATE]
        self._failed_in_a_row = 0.0
        self._groups_without_signal: Counter[str] = Counter()
        self._streaks: Counter[str] = Counter()
        self._warned: set[str] = set()
        self._have_learned: set[str] = set()
        self._first_gaps: list[float] = []

    def observe(self, episodes: Batch, meter: Meter) -> None:
        """Check one step's episodes and metrics."""
        if self._config.needs_engine:
            self._observe_sampling(episodes, meter)
            self._observe_failures(meter)
            self._observe_sources(meter)
        for role in ("actor", "critic"):
            if (norm := meter.get(f"{role}/grad_norm")) is not None:
                self._streaks[f"{role} stuck"] = (
                    0 if math.isfinite(norm) else self._streaks[f"{role} stuck"] + 1
                )
                self._have_learned |= {role} if math.isfinite(norm) else set()
            self._track(
                role,
                bool(meter.get(f"{role}/skipped_updates")),
                f"The {role} skipped an update, since its gradient was not finite; "
                f"{role}/skipped_updates counts them. If it recurs, lower the learning rate, or "
                "look for huge rewards.",
                steps=1,
            )

    def require_learning(self, is_last_step: bool) -> None:
        """Raise `StopError` if a role's gradient has not been finite for several steps, or if all
        episodes fail."""
        is_lasting = self._streaks["all failed"] >= STEPS_IN_A_ROW
        if is_lasting and self._failed_in_a_row >= MOST_FAILURES_IN_A_ROW:
            raise StopError(
                f"Each of the last {self._failed_in_a_row:,.0f} episodes has failed, so the run "
                "learns nothing. The first causes are in the log. Mend them, or start from a model "
                "that sometimes finishes. To go on regardless, set reward.max_failure_ratio=1."
            )
        for role in ("actor", "critic"):
            steps = self._streaks[f"{role} stuck"]
            if steps >= STEPS_IN_A_ROW or (
                is_last_step and steps and role not in self._have_learned
            ):
                raise StopError(
                    f"The {role}'s gradient was NaN or infinite in every update of the last "
                    f"{steps} step(s), so it learns nothing. Look for huge rewards or a fault in "
                    "the loss, or lower the learning rate."
                )

    def _observe_sampling(self, episodes: Batch, meter: Meter) -> None:
        config = self._config
        self._track(
            "teacher",
            meter.get("self_distillation/reprompt_sample_fraction") == 0,
            f"SDPO's teacher has had no solution or feedback for {STEPS_IN_A_ROW} steps: no "
            f"response reached {DISTILLATION}.success_reward_threshold, and none had feedback. "
            "Lower the threshold, or return feedback from the reward function.",
        )
        self._track(
            "signal",
            not config.distillation and not _has_signal(episodes, config.rollout.n),
            f"No group has had any reward signal for {STEPS_IN_A_ROW} steps: its responses all "
            f"score the same, {meter.get('critic/score/mean', 0):g} on average. Read some "
            "responses (`tandem report`), check the reward function on them, or use data that the "
            "model sometimes solves.",
        )
        clip_ratio = meter["response_length/clip_ratio"]
        limit = f"data.max_response_length from {config.data.max_response_length}"
        if meter.get("agent/replies_cut_by_max_tokens", 0) > clip_ratio * len(episodes) / 2:
            limit = "the max_tokens that the agent asks for"
        self._track(
            "length",
            clip_ratio > 0.5 and not config.rollout.ignore_eos,
            f"Most responses are cut at the length limit: {clip_ratio:.0%} this step. Raise "
            f"{limit}, or check the chat template and the end-of-sequence ids.",
        )
        # The tokens of older weights differ from the trainer's for that reason alone.
        if (gap := meter.get(GAP)) is not None and not meter.get(STALENESS):
            self._first_gaps = [*self._first_gaps, gap][:STEPS_IN_A_ROW]
            initial_gap = statistics.median(self._first_gaps)
            self._track(
                "first gap",
                self._first_gaps[0] > self._large_gap,
                f"The log-prob gap between sampler and trainer is large from the start: {gap:.3g}. "
                "The engine may compute long sequences in another way, or route tokens to other "
                "experts. Set algorithm.rollout_correction.rollout_is=token.",
                steps=1,
            )
            self._track(
                "gap",
                gap > max(GAP_GROWTH * initial_gap, GAP_FLOOR),
                f"The log-prob gap between sampler and trainer has grown from {initial_gap:.3g} to "
                f"{gap:.3g}. Set algorithm.rollout_correction.rollout_is=token, or lower the "
                "learning rate.",
            )

    def _observe_failures(self, meter: Meter) -> None:
        for rate in self._failure_rates:
            for symptom, warning in rate.warnings(meter):
                self._track(symptom, True, warning, steps=1)
        failures = meter.get("reward/failures", 0)
        may_stop = self._config.reward.max_failure_ratio < 1
        have_all_failed = may_stop and failures == meter.get("reward/episodes")
        self._streaks["all failed"] = self._streaks["all failed"] + 1 if have_all_failed else 0
        self._failed_in_a_row = self._failed_in_a_row + failures if have_all_failed else 0

    def _observe_sources(self, meter: Meter) -> None:
        matches = [] if self._config.distillation else filter(None, map(NO_SIGNAL.fullmatch, meter))
        for name, source in (match.group(0, 1) for match in matches):
            lacks_signal = meter[name] == 1
            groups = self._groups_without_signal[name] + int(meter[f"source/{source}/groups"])
            self._groups_without_signal[name] = groups if lacks_signal else 0
            self._track(
                name,
                lacks_signal,
                f"The source {one_line(source)} has had no reward signal in its last {groups} "
                "groups: in each, all responses score the same. Read some (`tandem report`), and "
                "check its reward on them.",
                steps=STEPS_IN_A_ROW if groups >= FEWEST_GROUPS_WITHOUT_SIGNAL else math.inf,
            )

    def _track(
        self, symptom: str, present: bool, warning: str, steps: float = STEPS_IN_A_ROW
    ) -> None:
        """Log the warning once, when the symptom has been present for `steps` consecutive steps."""
        self._streaks[symptom] = self._streaks[symptom] + 1 if present else 0
        if self._streaks[symptom] >= steps and symptom not in self._warned:
            self._warned.add(symptom)
            log.warning("warning: %s", warning)


def _has_signal(episodes: Batch, group_size: int) -> bool:
    """Return whether scores differ within any group, or within the batch if each prompt has one
    response."""
    if group_size == 1:
        return len(np.unique(episodes.scores[~np.isnan(episodes.scores)])) > 1
    return bool(Groups(episodes).differ(episodes.scores).any())
