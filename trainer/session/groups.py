"""The groups that a session's engines are sampling, each for one call.

One thread at a time calls `advance`: the main one, or the generator's while the models compute.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from config.errors import UserError
from rollout.batch import Batch, Finish
from rollout.engines.base import Sampling
from rollout.episodes import ENGINE_ERROR, Episode
from tandem_internal.session_values import AsSampled, Sample
from trainer.cluster.generator import Generator
from trainer.cluster.policies import NOT_FINITE
from trainer.session.calls import Call


@dataclass
class SampleGroup:
    """The episodes of one call of `sample`, and those of them that have ended."""

    call: Call
    episodes: list[Episode]
    version: int
    release: Callable[[], None]
    """It is called once the engines no longer need the group's weights."""
    ended: list[Batch] = field(default_factory=list)


class RunningGroups:
    """It hands groups to the engines, and resolves each one's future as its last episode ends."""

    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._new: deque[SampleGroup] = deque()
        self._running: dict[int, SampleGroup] = {}
        # One client's diverged adapter must fail only its own calls.
        generator.open(Sampling(1), "session", requires_finite=False)

    def __bool__(self) -> bool:
        return bool(self._new or self._running)

    def add(self, group: SampleGroup) -> None:
        self._new.append(group)

    def advance(self) -> None:
        """Let the engines generate for a moment."""
        while self._new:
            group = self._new.popleft()
            self._running[group.episodes[0].prompt.group_id] = group
            self._generator.submit(group.episodes)
        if abandoned := [key for key, one in self._running.items() if one.call.future.done()]:
            self._generator.cancel(abandoned)
            for key in abandoned:
                self._running.pop(key).release()
        self._collect(self._generator.poll())
        # Slices grow with the time since a step began, and a new call waits for the next one.
        self._generator.end_step()

    def pause(self) -> None:
        """Stop the engines if the models need their devices."""
        self._collect(self._generator.pause())

    def fail(self, error: BaseException) -> None:
        for group in (*self._new, *self._running.values()):
            group.call.fail(error)

    def _collect(self, batches: list[Batch]) -> None:
        for batch in batches:
            ended = batch.where(batch.finish != Finish.PAUSED)
            for key in set(ended.groups.tolist()):
                group = self._running[key]
                group.ended.append(ended.where(ended.groups == key))
                if sum(map(len, group.ended)) == len(group.episodes):
                    self._running.pop(key).release()
                    _resolve(group)


def _resolve(group: SampleGroup) -> None:
    rows = Batch.concat(group.ended)
    if error := next(filter(None, rows.extras.get(ENGINE_ERROR, ())), None):
        group.call.fail(UserError(error))
        return
    if not np.isfinite(rows.sampler_log_probs).all():
        group.call.fail(UserError(NOT_FINITE))
        return
    ordered = rows.take(np.argsort(rows.ids))
    group.call.succeed([_sample(row, group) for row in ordered.cut(range(len(rows) + 1))])


def _sample(row: Batch, group: SampleGroup) -> Sample:
    first = group.episodes[0]
    assert first.sampling
    top = first.sampling.top_log_probs  # A batch is as wide as its widest request.
    sets = None if row.kept_sets is None else row.kept_sets[0]
    return Sample(
        prompt=first.prompt.token_ids.tolist(),
        tokens=row.token_ids.tolist(),
        text=row.texts[0],
        log_probs=row.sampler_log_probs,
        is_truncated=bool(row.finish[0] == Finish.LENGTH),
        version=group.version,
        top_ids=row.sampler_top_ids[:, :top] if top else None,
        top_log_probs=row.sampler_top_log_probs[:, :top] if top else None,
        as_sampled=AsSampled(first.sampling.temperature, tuple(sets.encoded()) if sets else ()),
    )
