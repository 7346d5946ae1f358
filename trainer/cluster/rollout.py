"""Hand episodes to the engine's replicas, and collect them as they end.

A replica runs at most one slice at a time, and hears of new and cancelled episodes when its next
slice begins. An episode is either in the queue or in the share of one replica, until it has ended.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np

from rollout.batch import Batch
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from rollout.replica import EngineWork, Slice, SliceResult
from single_controller.base.errors import Fault, WorkerError
from single_controller.base.group import Call, WorkerGroup
from trainer.cluster.worker_calls import require_finite

# Short slices cost the driver's time, and long ones delay the end of a step. So they are a share of
# a step's time.
SLICES_PER_STEP, LONGEST_SLICE_S, POLLS_PER_SLICE = 60, 6.0, 4
# A replica holds more episodes than it runs, so that it stays full until its next slice.
WITH_RESERVE = 1.1
# Episodes in the queue wait for the end of a slice, so slices are shorter if there is a queue.
SHORTEST_SLICE_S, SHORTEST_SLICE_WITH_QUEUE_S = 0.5, 0.05


@dataclass(frozen=True, eq=False)
class Replica:
    """One copy of the engine, on these ranks of a group."""

    index: int
    group: WorkerGroup
    ranks: range

    def start_slice(self, order: Slice) -> Call:
        """Let the replica generate for a while. Only its first rank needs the episodes."""
        without_episodes = Slice(order.sampling, order.stream, pauses=order.pauses)
        orders = dict.fromkeys(self.ranks, (without_episodes,))
        orders[self.ranks[0]] = (order,)
        return self.group.start_call("generate", orders)


@dataclass
class _Share:
    """The unfinished episodes of one replica, with what its next slice must tell it."""

    episodes: dict[int, Episode] = field(default_factory=dict)
    started: list[Episode] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    call: Call | None = None
    stalled_s: float = 0
    """The length of the slices since the last one in which anything happened."""

    def add(self, episodes: list[Episode]) -> None:
        self.episodes |= {episode.id: episode for episode in episodes}
        self.started += episodes


class Rollout:
    """Episodes in flight with one way of sampling.

    They are split evenly between the replicas at once, unless `dynamic_dispatch` is set or the
    caller `refills` the rollout as it runs. Then groups wait in a queue for the least busy replica.

    `lose` takes a replica that has failed out of the list, or raises. Its episodes then start again
    on the others. If it `requires_finite`, a log-prob that is NaN or infinite ends the rollout.
    """

    def __init__(
        self,
        replicas: list[Replica],
        lose: Callable[[Replica, WorkerError], None],
        settings: EngineSettings,
        sampling: Sampling,
        stream: str,
        refills: bool = False,
        requires_finite: bool = True,
    ) -> None:
        self._replicas = replicas
        self._lose = lose
        self._config = settings.rollout
        self._refills = refills
        self._requires_finite = requires_finite
        self._has_queue = refills or settings.rollout.dynamic_dispatch
        # Up to the agents' own timeout, a replica may just be waiting for tools.
        self._stall_timeout_s = max(settings.stall_timeout_s, 1.1 * self._config.agent.timeout_s)
        self._order = Slice(sampling, stream)
        self._queue: deque[list[Episode]] = deque()
        """The groups that no replica has yet, the oldest first."""
        self._shares: dict[Replica, _Share] = defaultdict(_Share)
        self._most_per_replica = math.inf
        self._may_wait = False
        """Whether episodes may wait for a tool or for their turn, and then take no room."""
        self._is_paused = True
        self._work = EngineWork()
        self._step_began_at = time.monotonic()
        self._last_step_s = 0.0

    @property
    def is_running(self) -> bool:
        return bool(self._queue) or any(share.episodes for share in self._shares.values())

    def submit(self, episodes: list[Episode]) -> None:
        """Queue episodes. Those of one group must be consecutive."""
        replicas, most_running = len(self._replicas), self._config.max_num_seqs
        if replicas and not self._has_queue:
            # Consecutive episodes go to one replica, so that a prompt is cached in one place.
            bounds = np.linspace(0, len(episodes), replicas + 1).round().astype(int)
            for replica, (start, end) in zip(self._replicas, pairwise(bounds), strict=True):
                self._shares[replica].add(episodes[start:end])
            return
        self._queue += _by_group(episodes)
        self._may_wait |= any(one.row is not None or one.most_at_once for one in episodes)
        if replicas > 1 and not self._refills:
            # Half are held back for the replicas that turn out to be quick.
            assigned = sum(len(share.episodes) for share in self._shares.values())
            total = assigned + sum(map(len, self._queue))
            self._most_per_replica = min(most_running, math.ceil(total / replicas / 2))
        elif replicas > 1:
            self._most_per_replica = math.inf if self._may_wait else WITH_RESERVE * most_running

    def cancel(self, group_ids: Collection[int]) -> None:
        self._queue = deque(one for one in self._queue if one[0].prompt.group_id not in group_ids)
        for share in self._shares.values():
            for episode in list(share.episodes.values()):
                if episode.prompt.group_id in group_ids:
                    share.cancelled.append(share.episodes.pop(episode.id).id)

    def poll(self, groups: float = math.inf) -> list[Batch]:
        """Keep the replicas generating, and return the episodes that end within a moment."""
        self._distribute()
        self._is_paused = False
        step_s = max(self._last_step_s, time.monotonic() - self._step_began_at)
        shortest_s = SHORTEST_SLICE_WITH_QUEUE_S if self._has_queue else SHORTEST_SLICE_S
        seconds = min(max(step_s / SLICES_PER_STEP, shortest_s), LONGEST_SLICE_S)
        order = replace(self._order, seconds=seconds, groups=groups)
        for replica, share in self._shares.items():
            if not share.call and (share.episodes or share.cancelled):
                own = replace(order, started=share.started, cancelled=share.cancelled)
                share.call = replica.start_slice(own)
                share.started, share.cancelled = [], []
                share.stalled_s += seconds
        calls = {share.call: replica for replica, share in self._shares.items() if share.call}
        if not calls:
            time.sleep(seconds / POLLS_PER_SLICE)
            return []
        any_group = next(iter(calls.values())).group
        ending = any_group.wait_for_any(list(calls), seconds / POLLS_PER_SLICE)
        return self._collect([calls[call] for call in ending])

    def pause(self) -> list[Batch]:
        """Stop generating.

        Return the episodes that have ended, and the single-turn ones with their tokens so far.
        """
        if self._is_paused:
            return []
        self._is_paused = True
        # The running slices must end first, since a replica runs one at a time.
        ended = self._collect([replica for replica, share in self._shares.items() if share.call])
        busy = [replica for replica, share in self._shares.items() if share.episodes]
        order = replace(self._order, seconds=0, pauses=True)
        for replica in busy:
            self._shares[replica].call = replica.start_slice(order)
        return ended + self._collect(busy)

    def end_step(self) -> EngineWork:
        """Return what the engines have done since the last call."""
        now = time.monotonic()
        self._last_step_s = now - self._step_began_at
        self._step_began_at = now
        work, self._work = self._work, EngineWork()
        return work

    def _distribute(self) -> None:
        """Take back the episodes of lost replicas, and hand out the queue while there is room."""
        for lost in self._shares.keys() - self._replicas:
            groups = _by_group(self._shares.pop(lost).episodes.values())
            self._queue.extendleft(reversed(groups))
        while self._queue and self._replicas:
            shares = (self._shares[replica] for replica in self._replicas)
            share = min(shares, key=lambda share: len(share.episodes))
            if len(share.episodes) >= self._most_per_replica:
                return
            share.add(self._queue.popleft())

    def _collect(self, replicas: list[Replica]) -> list[Batch]:
        """Wait for these replicas' slices, and return the ended and the paused episodes."""
        batches = []
        for replica in replicas:
            share = self._shares[replica]
            call, share.call = share.call, None
            assert call
            try:
                result: SliceResult = call.get()[0]
                self._require_progress(replica, result)
            except WorkerError as error:
                self._lose(replica, error)
                continue
            self._work += result.work
            batches.append(_with_prompts(result.ended, share))
            for episode_id in batches[-1].ids.tolist():
                del share.episodes[episode_id]
            if result.paused:
                batches.append(_with_prompts(result.paused, share))
        batches = [batch for batch in batches if len(batch)]
        if self._requires_finite:
            for batch in batches:
                require_finite(batch, "sampler_log_probs", "engine")
        return batches

    def _require_progress(self, replica: Replica, result: SliceResult) -> None:
        """Raise if a replica answers, but its episodes do nothing.

        Their own timeout needs their event loop.
        """
        share = self._shares[replica]
        if result.work.steps or len(result.ended) or not share.episodes:
            share.stalled_s = 0
        elif share.stalled_s > self._stall_timeout_s:
            raise WorkerError(
                f"No progress in generate for {self._stall_timeout_s:g} s "
                "(trainer.stall_timeout_s): the process that serves the agents of rank "
                f"{replica.ranks[0]} is blocked, perhaps by a tool parser.",
                replica.ranks[0],
                "generate",
                Fault.PROCESS,
            )


def _with_prompts(rows: Batch, share: _Share) -> Batch:
    """Return a copy of the rows that are still wanted, with the driver's prompts.

    The original holds Ray's memory. The choices of experts stay there, since they are many times as
    large as the rest and are only passed on.
    """
    if not len(rows):
        return rows
    episodes = [share.episodes.get(episode_id) for episode_id in rows.ids.tolist()]
    prompts = {episode.prompt.group_id: episode.prompt for episode in episodes if episode}
    still_wanted = [row for row, episode in enumerate(episodes) if episode]
    return rows.with_columns(prompts=prompts).take(still_wanted)


def _by_group(episodes: Iterable[Episode]) -> list[list[Episode]]:
    return [list(group) for _, group in groupby(episodes, lambda one: one.prompt.group_id)]
