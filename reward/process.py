"""A scoring process. Messages hold built-in types only, since `reward` and `config` may be the user's names here."""

import asyncio
import inspect
import traceback
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.schema import CodeConfig
from config.system.user_code import callable_in, import_file, own_folder_first
from reward.function import KEY, Fields, RewardFunction, Sample, in_verls_form
from reward.scorers import code, default_compute_score
from reward.verl_imports import stand_in_for_verl


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    path, name, timeout_s, options, code_limits = connection.recv()
    code.limits = CodeConfig(**code_limits)
    with ExitStack() as imports:
        try:
            function = default_compute_score
            if path:
                stand_in_for_verl()
                imports.enter_context(own_folder_first(Path(path)))
                module = import_file(Path(path), f"{KEY}.path")
                function = in_verls_form(callable_in(module, name, f"{KEY}.name"), module)
            reward = RewardFunction(function, **options)
        except UserError as error:
            connection.send(str(error))
            return
        connection.send((reward.is_async, reward.is_batch))
        try:
            if reward.is_async:
                asyncio.run(_serve_concurrently(connection, reward, timeout_s))
            else:
                _serve_in_turn(connection, reward)
        except EOFError:
            return


def _serve_in_turn(connection: Connection, reward: RewardFunction) -> None:
    """On the main thread, where the function may use `signal.alarm`."""
    while True:
        number, samples = connection.recv()
        try:
            returned = reward.call(samples)
            results = reward.read(asyncio.run(returned) if inspect.iscoroutine(returned) else returned, len(samples))
        except (Exception, SystemExit):
            results = _failed(samples)
        connection.send((number, results))


async def _serve_concurrently(connection: Connection, reward: RewardFunction, timeout_s: float) -> None:
    async def answer(number: int, samples: list[Sample]) -> None:
        deadline = asyncio.timeout(timeout_s)
        try:
            async with deadline:
                results = reward.read(await reward.call(samples), len(samples))
        except (Exception, SystemExit):
            results = [timed_out(timeout_s)] * len(samples) if deadline.expired() else _failed(samples)
        connection.send((number, results))

    running: set[asyncio.Task[Any]] = set()
    while True:
        running.add(task := asyncio.create_task(answer(*await asyncio.to_thread(connection.recv))))
        task.add_done_callback(running.discard)


def timed_out(timeout_s: float) -> str:
    return f"The reward function took more than {timeout_s:g} s (reward.timeout_s)."


def _failed(samples: list[Sample]) -> list[Fields | str]:
    return [traceback.format_exc().rstrip()] * len(samples)
