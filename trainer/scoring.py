"""Score a batch of episodes, and decide what a failed call means."""

import logging
import re
from collections.abc import Callable, Mapping

import numpy as np

from config.errors import RunError
from config.schema import Config
from reward.function import Fields
from reward.pool import RewardPool
from rollout.batch import Batch, objects
from trainer.data.examples import Example

log = logging.getLogger("tandem")
CAUSES_SHOWN = 10


class Scorer:
    def __init__(self, config: Config, pool: RewardPool, check_workers: Callable[[], None]) -> None:
        self._config = config.reward
        self._pool = pool
        self._check_workers = check_workers
        self._shown: set[str] = set()

    def add_scores(self, batch: Batch, examples: Mapping[int, Example]) -> Batch:
        """Also adds the reward function's fields as `extras`. A row left out has the score NaN and no trained token."""
        samples = [examples[draw].sample(text) for draw, text in zip(batch.groups.tolist(), batch.texts, strict=True)]
        results = self._pool.score(samples, self._check_workers)
        causes = [result for result in results if isinstance(result, str)]
        for cause in causes:
            self._show_once(cause)
        if len(causes) == len(results):
            raise RunError(f"The reward function failed on every response. {causes[0].splitlines()[-1]}")
        fields: list[Fields] = [{} if isinstance(result, str) else result for result in results]
        fallback = np.nan if self._config.failure_score is None else self._config.failure_score
        scores = np.array([row.get("score", fallback) for row in fields], dtype=np.float64)
        names = dict.fromkeys(name for row in fields for name in row)
        return batch.with_columns(
            scores=scores,
            mask=batch.mask & batch.spread(~np.isnan(scores)),
            extras={name: objects([row.get(name) for row in fields]) for name in names},
        )

    def _show_once(self, cause: str) -> None:
        # An exception's text often quotes the response, so the same place in the code counts as the same cause.
        kind = "".join(re.findall(r'File ".*", line \d+', cause)) or cause
        if kind not in self._shown and len(self._shown) < CAUSES_SHOWN:
            self._shown.add(kind)
            log.warning(
                "A reward call failed; later ones like it are only counted in reward/failures.\n%s", printable(cause)
            )


def failures(batch: Batch) -> int:
    return sum(score is None for score in batch.extras["score"])


def printable(text: str) -> str:
    """Text that may come from the model must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: f"\\x{ord(match[0]):02x}", text)
