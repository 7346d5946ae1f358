"""Follow the share of episodes that fail, and say when it is high or has risen."""

import math
from collections import deque

from config.log import warn_once
from trainer.monitoring.meter import Meter

STEPS_COMPARED = 5
HIGH_RATE = {"policy": 0.5, "infrastructure": 0.1}
SMALLEST_RISE, STANDARD_ERRORS = 0.02, 4
"""A rise must be over both. A group's episodes tend to fail together, so the usual 2 or 3 would
give false alarms."""
ADVICE = {
    "policy": "They are trained on as losses. If the model is not the cause, mend that, or raise "
    "tandem.InfrastructureError for it.",
    "infrastructure": (
        "They are left out of training. If the model can cause this, it escapes a loss in this "
        "way: raise tandem.PolicyError for it, or for a judge set reward.judge.on_unreadable=loss."
    ),
}


class FailureRate:
    """One kind of failure in the first and the latest steps, as pairs of failures and episodes."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._first: list[tuple[float, float]] = []
        self._latest: deque[tuple[float, float]] = deque(maxlen=STEPS_COMPARED)

    def observe(self, meter: Meter) -> None:
        """Take in a step, and warn the first time that the rate is high, or has risen."""
        # A step joins the first ones only as it leaves the latest, so the two never overlap.
        if len(self._latest) == STEPS_COMPARED and len(self._first) < STEPS_COMPARED:
            self._first.append(self._latest[0])
        metric = f"reward/{self._kind}_failures"
        self._latest.append((meter.get(metric, 0), meter.get("reward/episodes", 0)))
        failures, episodes = map(sum, zip(*self._latest, strict=True))
        if not failures or len(self._latest) < STEPS_COMPARED:
            return
        rate = failures / episodes
        advice = f"{ADVICE[self._kind]} `tandem report` shows the causes."
        if rate > HIGH_RATE[self._kind]:
            warn_once(
                f"high {metric}",
                "warning: %s",
                f"{rate:.0%} of the latest episodes have failed ({metric}). {advice}",
            )
        first_failures, first_episodes = map(sum, zip((0, 0), *self._first, strict=True))
        if first_episodes:
            before = first_failures / first_episodes
            pooled = (failures + first_failures) / (episodes + first_episodes)
            error = math.sqrt(pooled * (1 - pooled) * (1 / episodes + 1 / first_episodes))
            if rate - before > max(SMALLEST_RISE, STANDARD_ERRORS * error):
                warn_once(
                    f"rising {metric}",
                    "warning: %s",
                    f"The share of episodes that fail has risen from {before:.1%} to {rate:.1%} "
                    f"({metric}). {advice}",
                )
