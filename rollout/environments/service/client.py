"""The worker's side of the agent service.

It has no thread, and reads the channel between the engine's steps.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from config.errors import LostProcessError
from rollout.batch import Batch
from rollout.engines.base import Completion, Request, Sampling
from rollout.engines.resumable import RequestChanges
from rollout.environments.messages import Abandoned, Ended, Event
from rollout.episodes import Episode, batch_of
from rollout.tokenizer import is_self_contained
from tandem_internal.channel import Channel
from tandem_internal.child import Child

# This is longer than the service gives its agents to stop.
CLOSE_WAIT_S = 15.0
KILLED = "That comes from `kill -9`, or from a lack of memory: see `dmesg` on that host."


@dataclass(frozen=True)
class ServiceSettings:
    """How a worker starts its agent service."""

    build: Callable[[Path], Any]
    """It is pickled, and called in the service with the model's folder. It returns `Agents`."""
    needs_torch: bool
    """Whether anything but the tokenizer may import torch there."""
    timeout_s: float
    """The longest that the service may take to start, or to take or to finish a message."""


class AgentService:
    """The handle on a service. `stop` is the `kill` of its `Child`."""

    def __init__(self, channel: Channel, stop: Callable[[float], str]) -> None:
        self._channel = channel
        self._stop = stop
        self._inboxes: list[list[Event]] = []
        """The events of each rollout that it has not taken yet."""

    @staticmethod
    def start(settings: ServiceSettings, folder: Path) -> "AgentService":
        """Start the process, or raise why the agents cannot start.

        It does not outlive the thread that calls this.
        """
        child = Child(
            "rollout.environments.service.process", is_trusted=True, timeout_s=settings.timeout_s
        )
        service = AgentService(child.channel, child.kill)
        try:
            with service._noticing_loss():
                child.channel.send(settings.needs_torch or not is_self_contained(folder))
                child.channel.send(partial(settings.build, folder))
            service._receive()
        except BaseException:
            child.kill()
            raise
        return service

    def fileno(self) -> int:
        """Return the descriptor that becomes readable when something has happened."""
        return self._channel.fileno()

    def open(self, sampling: Sampling, stream: str, first_request_id: int = 0) -> "AgentRequests":
        """Begin a rollout."""
        rollout = len(self._inboxes)
        self._inboxes.append([])
        self.send(rollout, "open", sampling, stream, first_request_id)
        return AgentRequests(self, rollout)

    def send(self, rollout: int, method: str, *arguments: object) -> None:
        """Have a method of the service's `AgentRollout` called, or a new one opened."""
        with self._noticing_loss():
            self._channel.send((rollout, method, *arguments))

    def take_events(self, rollout: int, wait_s: float) -> list[Event]:
        """Return what has happened in a rollout.

        If nothing has, it may wait that long for something to.
        """
        wait_s = 0 if self._inboxes[rollout] else wait_s
        while self._channel.has_message(wait_s):
            self._receive()
            wait_s = 0
        events, self._inboxes[rollout] = self._inboxes[rollout], []
        return events

    def close(self) -> None:
        """End the service, which first ends its agents and tools."""
        self._channel.close()
        self._stop(CLOSE_WAIT_S)

    def _receive(self) -> None:
        with self._noticing_loss():
            message = self._channel.receive()
        if isinstance(message, Exception):
            raise message
        for rollout, event in message:
            self._inboxes[rollout].append(event)

    @contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            self._stop(0)
            raise LostProcessError(
                "The process that serves the agents does not answer (trainer.stall_timeout_s plus "
                "reward.startup_timeout_s). It is frozen, perhaps by a plugin or a tool parser."
            ) from None
        except OSError:
            ending = self._stop(CLOSE_WAIT_S)
            advice = KILLED if "SIGKILL" in ending else "What it printed is in the worker's output."
            raise LostProcessError(
                f"The process that serves the agents ended with {ending}. {advice}"
            ) from None


class AgentRequests:
    """A `RequestSource` whose episodes run in the service, which makes a request for each turn."""

    def __init__(self, service: AgentService, rollout: int) -> None:
        self._service, self._rollout = service, rollout
        self._running: set[int] = set()
        self._ended: list[int] = []
        self._rows: dict[int, Batch] = {}

    def start(self, episodes: Sequence[Episode]) -> None:
        if episodes:
            self._running.update(episode.id for episode in episodes)
            self._service.send(self._rollout, "start", list(episodes))

    def cancel(self, episode_ids: Collection[int]) -> None:
        if episode_ids:
            self._running.difference_update(episode_ids)
            self._service.send(self._rollout, "cancel", list(episode_ids))

    def take_changes(self, wait_s: float) -> RequestChanges:
        changes = RequestChanges([], [])
        for event in self._service.take_events(self._rollout, wait_s):
            match event:
                case Request():
                    changes.added.append((event, None))
                case Abandoned(request_id):
                    changes.cancelled.append(request_id)
                # An episode may have ended while its cancellation was on the way.
                case Ended(episode_id, row) if episode_id in self._running:
                    self._running.remove(episode_id)
                    self._ended.append(episode_id)
                    self._rows[episode_id] = row
        return changes

    def deliver(self, completions: Sequence[Completion]) -> None:
        self._service.send(self._rollout, "deliver", list(completions))

    def take_ended(self) -> list[int]:
        ended, self._ended = self._ended, []
        return ended

    def take_rows(self, episode_ids: Sequence[int]) -> Batch:
        return Batch.concat([batch_of({}), *map(self._rows.pop, episode_ids)])

    def paused_rows(self, so_far: Mapping[int, Completion]) -> Batch:
        """Return no rows, since the state of an agent and of its tools cannot be stored."""
        return batch_of({})
