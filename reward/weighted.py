"""Combine several reward functions into one, whose score is their weighted sum."""

import asyncio
import inspect
import traceback
from typing import Any, NamedTuple

from config.failures import Failure, is_outage, stated_kind
from reward.function import NOT_APPLICABLE, TOKEN_REWARDS, Fields, Result, RewardFunction, Sample
from reward.trl_function import TrlFunction

KINDS = ("policy", None, "infrastructure")


class Part(NamedTuple):
    """One of the functions. Its score is logged under `name`."""

    name: str
    function: RewardFunction | TrlFunction
    weight: float


class WeightedRewards:
    """Reward functions of any forms, with the interface of `RewardFunction`.

    A response fails if any of them fails.
    """

    def __init__(self, parts: list[Part]) -> None:
        self._parts = parts
        self.is_async = any(part.function.is_async for part in parts)
        self.is_batch = any(part.function.is_batch for part in parts)
        self.arguments = {name for part in parts for name in part.function.arguments}

    def call(self, samples: list[Sample]) -> Any:
        """Return each function's results or, if one of them is async, a coroutine that does."""
        if self.is_async:
            return self._call_concurrently(samples)
        return [
            [result for own in _calls(part, samples) for result in call_now(part.function, own)]
            for part in self._parts
        ]

    async def _call_concurrently(self, samples: list[Sample]) -> list[list[Result]]:
        async def call_part(part: Part) -> list[Result]:
            calls = await asyncio.gather(
                *(call_async(part.function, own) for own in _calls(part, samples))
            )
            return [result for results in calls for result in results]

        return await asyncio.gather(*map(call_part, self._parts))

    def read(self, returned: list[list[Result]], samples: list[Sample]) -> list[Result]:
        return list(map(self._combined, zip(*returned, strict=True)))

    def _combined(self, results: tuple[Result, ...]) -> Result:
        failures = [one for one in results if isinstance(one, Failure) and one != NOT_APPLICABLE]
        if failures:
            # A response that has made one function fail is a loss, whether or not another is down.
            return min(failures, key=lambda failure: KINDS.index(failure.kind))
        scored = [
            (part, dict(own))
            for part, own in zip(self._parts, results, strict=True)
            if isinstance(own, dict)
        ]
        if not scored:
            return NOT_APPLICABLE
        fields: Fields = {"score": sum(part.weight * own["score"] for part, own in scored)}
        fields |= {part.name: own.pop("score") for part, own in scored}
        per_token = [
            [part.weight * one for one in own.pop(TOKEN_REWARDS)]
            for part, own in scored
            if TOKEN_REWARDS in own
        ]
        for part, own in scored:
            fields |= {
                f"{part.name}/{name}" if name in fields else name: value
                for name, value in own.items()
            }
        return fields | (
            {TOKEN_REWARDS: list(map(sum, zip(*per_token, strict=True)))} if per_token else {}
        )


def _calls(part: Part, samples: list[Sample]) -> list[list[Sample]]:
    return [samples] if part.function.is_batch else [[sample] for sample in samples]


def call_now(
    reward: RewardFunction | TrlFunction | WeightedRewards, samples: list[Sample]
) -> list[Result]:
    """Call a function that is not async, and return each sample's fields or the traceback."""
    try:
        returned = reward.call(samples)
        return reward.read(
            asyncio.run(returned) if inspect.iscoroutine(returned) else returned, samples
        )
    except (Exception, SystemExit) as error:
        return _failed(error, samples)


async def call_async(
    reward: RewardFunction | TrlFunction | WeightedRewards, samples: list[Sample]
) -> list[Result]:
    """Do what `call_now` does, on an event loop."""
    try:
        returned = reward.call(samples)
        return reward.read(await returned if inspect.isawaitable(returned) else returned, samples)
    except (Exception, SystemExit) as error:
        return _failed(error, samples)


def _failed(error: BaseException, samples: list[Sample]) -> list[Result]:
    """Return an error's traceback as the result of each sample."""
    cause = "".join(traceback.format_exception(error)).rstrip()
    kind = "infrastructure" if is_outage(error) else stated_kind(error)
    return [Failure(cause, kind)] * len(samples)
