"""The main loop of a scoring process.

Its first message is the config. The later ones hold only built-in types, since by then `reward` and `config` may name
the user's own modules.
"""

import asyncio
import inspect
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.schema import RewardConfig
from config.system.user_code import callable_in, import_file, user_imports_first
from reward.function import KEY, Fields, RewardFunction, Sample, adapt_easyr1_function
from reward.scorers import code, default_compute_score
from reward.verl_imports import stand_in_for_verl


def serve(descriptor: int) -> None:
    """Load the reward function, report its form or why it cannot be loaded, and then answer calls."""
    connection = Connection(descriptor)
    config: RewardConfig = connection.recv()
    code.limits = config.code_execution
    custom = config.custom_reward_function
    with ExitStack() as imports:
        try:
            function = default_compute_score
            if custom.path:
                stand_in_for_verl()
                imports.enter_context(user_imports_first(Path(custom.path)))
                module = import_file(Path(custom.path), f"{KEY}.path")
                function = adapt_easyr1_function(callable_in(module, custom.name, f"{KEY}.name"), module)
            batch = bool(custom.path) and config.reward_manager.name == "batch"
            reward = RewardFunction(function, custom.reward_kwargs, batch, bare_is_acc=config.use_reward_loop)
        except UserError as error:
            connection.send(str(error))
            return
        connection.send((reward.is_async, reward.is_batch, reward.arguments))
        with suppress(EOFError):  # The driver has closed the connection.
            if reward.is_async:
                asyncio.run(_serve_concurrently(connection, reward, config.timeout_s))
            else:
                _serve_sequentially(connection, reward)


def _serve_sequentially(connection: Connection, reward: RewardFunction) -> None:
    """Answer one call at a time on the main thread, where the function may use `signal.alarm`."""
    while True:
        call_id, samples = connection.recv()
        try:
            returned = reward.call(samples)
            if inspect.iscoroutine(returned):
                returned = asyncio.run(returned)
            results = reward.read(returned, len(samples))
        except (Exception, SystemExit):
            results = _failed(samples)
        connection.send((call_id, results))


async def _serve_concurrently(connection: Connection, reward: RewardFunction, timeout_s: float) -> None:
    async def answer(call_id: int, samples: list[Sample]) -> None:
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                results = reward.read(await reward.call(samples), len(samples))
        except (Exception, SystemExit):
            results = [timed_out(timeout_s)] * len(samples) if deadline.expired() else _failed(samples)
        connection.send((call_id, results))

    running: set[asyncio.Task[Any]] = set()
    while True:
        task = asyncio.create_task(answer(*await asyncio.to_thread(connection.recv)))
        running.add(task)  # The event loop holds only a weak reference to a task.
        task.add_done_callback(running.discard)


def timed_out(timeout_s: float) -> str:
    """Return the message for a sample whose call took too long."""
    return f"The reward function took more than {timeout_s:g} s (reward.timeout_s)."


def _failed(samples: list[Sample]) -> list[Fields | str]:
    """Return the current exception's traceback as the result of each sample."""
    return [traceback.format_exc().rstrip()] * len(samples)
