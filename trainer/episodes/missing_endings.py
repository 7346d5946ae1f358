"""Charge an episode that has kept its agent from giving a last reward, if that can be negative.

Such an episode has not failed: a game that runs out of turns keeps the points that it has earned.
But if losing costs something, stalling until the limit must cost as much.
"""

from collections.abc import Sequence

import numpy as np

from reward.function import read_result
from rollout.batch import Array
from rollout.chat.trace import Trace
from trainer.monitoring.metrics import MOST_SOURCES, Metrics

LOWEST_ENDING = "reward/lowest_ending/"


def ending_charges(traces: Sequence[Trace], sources: Sequence[str], lowest: Metrics) -> Array:
    """Return what each episode must add to its score.

    `lowest` has the lowest negative last rewards of each data source, by the name of their metric.
    It learns from these episodes first.
    """
    lacking: list[list[str]] = []
    for trace, source in zip(traces, sources, strict=True):
        endings = {f"{LOWEST_ENDING}{source}/{name}": one for name, one in _endings(trace).items()}
        lacking.append([name for name, reward in endings.items() if reward is None])
        for name, reward in endings.items():
            has_room = name in lowest or len(lowest) < 2 * MOST_SOURCES
            if reward is not None and reward < lowest.get(name, 0) and has_room:
                lowest[name] = reward
    return np.array([sum(lowest.get(name, 0) for name in row) for row in lacking], float)


def _endings(trace: Trace) -> dict[str, float | None]:
    """Return the agent's own reward and that of its last turn.

    One that the episode has escaped is None.
    """
    if trace.failure or not trace.replies:
        return {}
    returned = read_result(trace.reward, ("score",))
    endings = {"returned": returned["score"] if isinstance(returned, dict) else None}
    if trace.ended_at_limit or trace.left_unfinished:
        return endings | {"last_turn": None}
    return endings | {"last_turn": trace.turn_rewards[-1] if trace.turn_rewards else 0}
