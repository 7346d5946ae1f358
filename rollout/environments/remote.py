"""Run a function's episodes in an agent process, whose `conversation` calls the service."""

import asyncio
import inspect
import itertools
import os
import pickle
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import asdict
from queue import SimpleQueue
from typing import Any

from config.failures import stated_kind
from rollout.chat.interface import LimitReachedError, RefusedError, Reply, ToolOutput, with_images
from rollout.chat.tool_calls import ToolCall
from rollout.chat.tool_values import text_and_images
from tandem_internal.channel import Channel
from tandem_internal.json_values import to_json_value

Agent = Callable[[dict[str, Any], "RemoteConversation"], Any]


class _Service:
    """The agent's handle on the service. Any thread may call."""

    def __init__(self, channel: Channel) -> None:
        self.episodes: SimpleQueue[tuple[str, bytes]] = SimpleQueue()
        self._channel = channel
        self._lock = threading.Lock()  # Two threads' messages must not interleave.
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = itertools.count()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, *message: Any) -> None:
        with self._lock:
            self._channel.send_json(message, _plain)

    def call(self, method: str, **arguments: Any) -> Future[Any]:
        call_id = next(self._call_ids)
        self._calls[call_id] = result = Future[Any]()
        result.add_done_callback(
            lambda _: self.send("cancel", call_id) if result.cancelled() else None
        )
        self.send("call", call_id, method, arguments)
        return result

    def _listen(self) -> None:
        with suppress(ConnectionError):
            while True:
                with suppress(InvalidStateError):  # The caller has cancelled.
                    self._take(self._channel.receive())

    def _take(self, message: list[Any]) -> None:
        match message:
            case ["episode", key, row]:
                self.episodes.put((key, row))
            case ["result", call_id, value]:
                self._calls.pop(call_id).set_result(value)
            case ["refused", call_id, text, is_limit]:
                kind = LimitReachedError if is_limit else RefusedError
                self._calls.pop(call_id).set_exception(kind(text))


def _plain(value: Any) -> Any:
    """Convert what JSON lacks, such as a message object of OpenAI's client."""
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True)
    return to_json_value(value)


class RemoteConversation:
    """One episode, as docs/api.md describes it.

    `generate` and `call_tool` block, or are awaited in async code.
    """

    def __init__(self, service: _Service, base_url: str, api_key: str) -> None:
        self.base_url, self.api_key = base_url, api_key
        self._service: _Service | None = service

    @property
    def has_turns_left(self) -> bool:
        return self.tell("has_turns_left")

    def add(self, role: str, content: Any) -> None:
        parts = (
            (content, content.images)
            if isinstance(content, ToolOutput)
            else text_and_images(content, str)
        )
        self.tell("add", role=role, content=with_images(*parts))

    def restart(self, messages: list[dict[str, Any]]) -> None:
        self.tell("restart", messages=list(map(dict, messages)))

    def add_reward(self, reward: float) -> None:
        self.tell("add_reward", reward=reward)

    def generate(
        self,
        messages: Any = None,
        *,
        tools: Any = None,
        stop: str | list[str] | None = None,
        max_tokens: int | None = None,
    ) -> Any:
        def read(fields: dict[str, Any]) -> Reply:
            return Reply(
                tool_calls=[ToolCall(**call) for call in fields.pop("tool_calls")], **fields
            )

        return self._slow_call(
            read, "generate", messages=messages, tools=tools, stop=stop, max_tokens=max_tokens
        )

    def call_tool(self, call: ToolCall) -> Any:
        return self._slow_call(lambda parts: ToolOutput(*parts), "call_tool", **asdict(call))

    def tell(self, method: str, **arguments: Any) -> Any:
        """Call a method of the service's `LoopConversation`, and wait for it. This is internal."""
        return self._call(method, **arguments).result()

    def close(self) -> None:
        """Keep a thread that outlives its episode from reaching the next one. This is internal."""
        self._service = None

    def _call(self, method: str, **arguments: Any) -> Future[Any]:
        if not self._service:
            raise RefusedError("This conversation's episode has ended.")
        return self._service.call(method, **arguments)

    def _slow_call(self, read: Callable[[Any], Any], method: str, **arguments: Any) -> Any:
        async def awaited() -> Any:
            return read(await asyncio.wrap_future(self._call(method, **arguments)))

        with suppress(RuntimeError):
            asyncio.get_running_loop()
            return awaited()
        return read(self.tell(method, **arguments))


def serve_episodes(agent: Agent, base_url: str) -> None:
    """Run the episodes that arrive on standard input in turn, and report how each has ended."""
    service = _Service(Channel(socket.socket(fileno=os.dup(0))))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _reseed(getattr(agent, "__globals__", {}))
    # One event loop serves all episodes, since a client may be bound to it.
    with asyncio.Runner() as runner:
        while True:
            key, row = service.episodes.get()
            conversation = RemoteConversation(service, base_url, key)
            failure = kind = None
            try:
                reward = agent(pickle.loads(row), conversation)
                if inspect.iscoroutine(reward):
                    reward = runner.run(reward)
                reward = to_json_value(reward)
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                # Only a stated kind counts. The model could cause any other error, such as by
                # naming a dead host.
                reward, failure, kind = None, traceback.format_exc().rstrip(), stated_kind(error)
            conversation.close()
            service.send("ended", reward, failure, kind == "infrastructure", _has_children())


def _reseed(variables: dict[str, Any]) -> None:
    """Reseed the libraries' generators and those among these variables, so that forks differ."""
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random:
        numpy_random.seed()
    for value in [
        getattr(sys.modules.get("torch"), "default_generator", None),
        *variables.values(),
    ]:
        if numpy_random and isinstance(value, numpy_random.Generator):
            value.bit_generator.state = type(value.bit_generator)().state
        elif type(value).__name__ in ("Random", "RandomState", "Generator"):
            getattr(value, "seed", bool)()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
