"""The main loop of a scoring process.

Its first message is the config. The later ones hold only built-in types, since by then `reward` and
`config` may name the user's own modules.
"""

import asyncio
from contextlib import ExitStack, suppress

from config.errors import UserError
from config.failures import Failure
from config.schema import RewardConfig
from reward.function import Result, Sample
from reward.loading import Reward, load_reward
from reward.scorers import code
from reward.weighted import call_async, call_now
from tandem_internal.channel import Channel


def serve(channel: Channel) -> None:
    """Load the reward function, report its form or why it does not load, and then answer calls."""
    config: RewardConfig = channel.receive()
    code.limits = config.code_execution
    with ExitStack() as imports:
        try:
            reward = load_reward(config, imports)
        except UserError as error:
            channel.send(str(error))
            return
        channel.send((reward.is_async, reward.is_batch, reward.arguments))
        with suppress(ConnectionError):  # The driver has closed the channel.
            if reward.is_async:
                asyncio.run(_serve_concurrently(channel, reward, config.timeout_s))
            while True:  # One call at a time on the main thread, so `signal.alarm` works.
                call_id, samples = channel.receive()
                _answer(channel, call_id, call_now(reward, samples))


async def _serve_concurrently(channel: Channel, reward: Reward, timeout_s: float) -> None:
    async def answer(call_id: int, samples: list[Sample]) -> None:
        try:
            async with asyncio.timeout(timeout_s):
                results = await call_async(reward, samples)
        except TimeoutError:
            results = [timed_out(timeout_s)] * len(samples)
        _answer(channel, call_id, results)

    running: set[asyncio.Task[None]] = set()
    while True:
        task = asyncio.create_task(answer(*await asyncio.to_thread(channel.receive)))
        running.add(task)  # The event loop holds only a weak reference to a task.
        task.add_done_callback(running.discard)


def _answer(channel: Channel, call_id: int, results: list[Result]) -> None:
    """Send the results, with each failure as a pair of its cause and its kind."""
    plain = [(str(one), one.kind) if isinstance(one, Failure) else one for one in results]
    channel.send((call_id, plain))


def timed_out(timeout_s: float) -> Failure:
    """Return the message for a sample whose call took too long."""
    return Failure(f"The reward function took more than {timeout_s:g} s (reward.timeout_s).")
