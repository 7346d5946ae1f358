"""The main loop of a scoring process.

Its first message is the config. The later ones hold only built-in types, since by then `reward` and
`config` may name the user's own modules.
"""

import asyncio
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from config.errors import UserError
from config.failures import Failure
from config.schema import RewardConfig
from reward.function import Result, Sample
from reward.loading import Reward, load_reward
from reward.scorers import code
from reward.weighted import call_now, failed


def serve(descriptor: int) -> None:
    """Load the reward function, report its form or why it cannot be loaded, and then answer
    calls."""
    connection = Connection(descriptor)
    config: RewardConfig = connection.recv()
    code.limits = config.code_execution
    with ExitStack() as imports:
        try:
            reward = load_reward(config, imports)
        except UserError as error:
            connection.send(str(error))
            return
        connection.send((reward.is_async, reward.is_batch, reward.arguments))
        with suppress(EOFError):  # The driver has closed the connection.
            if reward.is_async:
                asyncio.run(_serve_concurrently(connection, reward, config.timeout_s))
            else:
                _serve_sequentially(connection, reward)


def _serve_sequentially(connection: Connection, reward: Reward) -> None:
    """Answer one call at a time on the main thread, where the function may use `signal.alarm`."""
    while True:
        call_id, samples = connection.recv()
        _answer(connection, call_id, call_now(reward, samples))


async def _serve_concurrently(connection: Connection, reward: Reward, timeout_s: float) -> None:
    async def answer(call_id: int, samples: list[Sample]) -> None:
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                results = reward.read(await reward.call(samples), samples)
        except (Exception, SystemExit) as error:
            results = (
                [timed_out(timeout_s)] * len(samples)
                if deadline.expired()
                else failed(error, samples)
            )
        _answer(connection, call_id, results)

    running: set[asyncio.Task[Any]] = set()
    while True:
        task = asyncio.create_task(answer(*await asyncio.to_thread(connection.recv)))
        running.add(task)  # The event loop holds only a weak reference to a task.
        task.add_done_callback(running.discard)


def _answer(connection: Connection, call_id: int, results: list[Result]) -> None:
    """Send the results, with each failure as a pair of its cause and its kind."""
    connection.send(
        (call_id, [(str(one), one.kind) if isinstance(one, Failure) else one for one in results])
    )


def timed_out(timeout_s: float) -> Failure:
    """Return the message for a sample whose call took too long."""
    return Failure(f"The reward function took more than {timeout_s:g} s (reward.timeout_s).")
