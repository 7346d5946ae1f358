"""Say which samples are right, in the same way for validation and for `tandem evaluate`."""

import numpy as np

from config.schema import RewardConfig
from rollout.batch import Array, Batch, as_numbers
from trainer.episodes.failed_episodes import of_kind
from trainer.episodes.reward_terms import AGENT

RIGHT_FROM = 0.5


def are_right(batch: Batch, config: RewardConfig, right_from: float = RIGHT_FROM) -> Array:
    """Return whether each row has not failed, and has an `acc`, or else a main reward, of at least
    `right_from`."""
    # The sum of several rewards says little about whether an answer is right, so the first of them
    # decides.
    first_function = [entry.rpartition(":")[2] for entry in config.functions[:1]]
    values = np.full(len(batch), np.nan)
    for name in ("acc", AGENT, *first_function, "score"):
        if name in batch.extras:
            values = np.where(np.isnan(values), as_numbers(batch.extras[name]), values)
    return (values >= right_from) & of_kind(batch, None)
