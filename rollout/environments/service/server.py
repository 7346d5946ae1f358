"""The service's side of the channel: it obeys the worker, and reports what the episodes do."""

import threading
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from rollout.environments.messages import Event
from rollout.environments.runner import AgentRollout, Agents
from rollout.environments.service.process import sendable
from tandem_internal.channel import Channel


class Server:
    """The worker gets lists of (rollout, event), or an error to raise.

    Reading and writing each have a thread. So the engine never waits for the agents' event loop,
    and that loop goes on while the worker trains and reads nothing.
    """

    def __init__(self, channel: Channel, agents: Agents) -> None:
        self._channel, self._agents = channel, agents
        self._rollouts: dict[int, AgentRollout] = {}
        self._outbox: SimpleQueue[tuple[int, Event] | Exception] = SimpleQueue()

    def run(self) -> None:
        """Serve until the worker closes its end."""
        threading.Thread(target=self._write, name="events", daemon=True).start()
        while True:
            try:
                self._agents.event_loop.call_soon_threadsafe(self._obey, *self._channel.receive())
            except OSError:
                return
            except Exception as error:  # A row may hold an object that cannot be unpickled here.
                self._outbox.put(error)

    def _obey(self, rollout: int, method: str, *arguments: Any) -> None:
        try:
            if method == "open":
                report = partial(self._report, rollout)
                self._rollouts[rollout] = AgentRollout(self._agents, report, *arguments)
            else:
                getattr(self._rollouts[rollout], method)(*arguments)
        except Exception as error:  # The event loop would only log it.
            self._report(rollout, error)

    def _report(self, rollout: int, event: Event | Exception) -> None:
        self._outbox.put(event if isinstance(event, Exception) else (rollout, event))

    def _write(self) -> None:
        with suppress(OSError):
            while True:
                # One message holds all that has happened, so the engine reads about one for each of
                # its steps.
                events = [self._outbox.get()]
                events += [self._outbox.get() for _ in range(self._outbox.qsize())]
                error = next((event for event in events if isinstance(event, Exception)), None)
                try:
                    self._channel.send(sendable(error) if error else events)
                except Exception as pickling_error:
                    self._channel.send(sendable(pickling_error))
