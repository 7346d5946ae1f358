"""Compute the log-probs of many requests' prompts in one pass.

The SDK asks for each prompt in a request of its own, and a pass over one row wastes the devices.
"""

import asyncio
from collections import deque
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tandem_internal.session_values import Output, Row
from trainer.serve.results import awaited
from trainer.session.session import Session

TOKENS_PER_PASS = 32_768
"""Other clients wait for a pass, so it takes no further row after this many tokens."""


class _Kind(NamedTuple):
    """What the rows of one pass have in common."""

    weights: Path | None
    top_k: int
    target_width: tuple[int, ...]


Waiting = deque[tuple[Row, asyncio.Future[Output]]]


class Scoring:
    """The rows that arrive during one pass make up the next."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._waiting: dict[_Kind, Waiting] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def score(self, weights: Path | None, row: Row, top_k: int = 0) -> asyncio.Future[Output]:
        """Return the output for one row. It must be valid, or it would fail the others too."""
        kind = _Kind(weights, top_k, np.shape(row.columns.get("targets", 0))[1:])
        if kind not in self._waiting:
            self._waiting[kind] = deque()
            self._tasks.add(task := asyncio.create_task(self._work_off(kind)))
            task.add_done_callback(self._tasks.discard)
        future = asyncio.get_running_loop().create_future()
        self._waiting[kind].append((row, future))
        return future

    async def _work_off(self, kind: _Kind) -> None:
        while taken := _next_pass(self._waiting[kind]):
            call = self._session.forward(kind.weights, list(taken.values()), top_k=kind.top_k)
            [output] = await asyncio.gather(awaited(call), return_exceptions=True)
            for index, future in enumerate(taken):
                if future.cancelled():
                    continue
                if isinstance(output, BaseException):
                    future.set_exception(output)
                else:
                    future.set_result(_of_row(output, index))
        del self._waiting[kind]


def _next_pass(waiting: Waiting) -> dict[asyncio.Future[Output], Row]:
    taken, tokens = {}, 0
    while waiting and tokens < TOKENS_PER_PASS:
        row, future = waiting.popleft()
        if not future.cancelled():
            taken[future] = row
            tokens += len(row.prompt) + len(row)
    return taken


def _of_row(output: Output, index: int) -> Output:
    tops = (output.top_ids, output.top_log_probs)
    return Output([output.log_probs[index]], None, *(top and [top[index]] for top in tops))
