"""Cut a step's batch into the mini-batches of its optimizer steps, and order those over epochs."""

from dataclasses import dataclass

import numpy as np

from config.schema import UpdateConfig
from config.schema.training import DEFAULT_MINI_BATCH_PROMPTS
from rollout.batch import IDS_PER_ENVIRONMENT, Array, Batch
from rollout.episodes import request_seed
from trainer.cluster.model import Model
from workers.losses.aggregation import Totals


@dataclass(eq=False)
class MiniBatch:
    """The rows of one optimizer step that have a gradient, and the denominators of all its rows."""

    rows: Batch
    totals: Totals


def mini_batch_masks(batch: Batch, settings: UpdateConfig) -> list[Array]:
    """Return which rows each mini-batch holds. A group stays whole, and the last may be smaller."""
    numbers = _group_places(batch) // (settings.ppo_mini_batch_size or DEFAULT_MINI_BATCH_PROMPTS)
    return [numbers == number for number in np.unique(numbers)]


def _group_places(batch: Batch) -> Array:
    """Return the place of each row's group, in an order that spreads each environment evenly.

    Otherwise each optimizer step would see one environment. The batch's first group stays first.
    """
    group_ids, first_rows, of_row = np.unique(batch.groups, return_index=True, return_inverse=True)
    environments = group_ids // IDS_PER_ENVIRONMENT
    _, starts, own, counts = np.unique(
        environments, return_index=True, return_inverse=True, return_counts=True
    )
    way_through = (np.arange(len(group_ids)) - starts[own]) / counts[own]
    return np.argsort(np.lexsort((first_rows, way_through)))[of_row]


def optimizer_steps(model: Model, batch: Batch, computed: Array, counted: Array) -> list[MiniBatch]:
    """Return the mini-batch of each optimizer step. A later epoch repeats the first one's objects.

    Only the `computed` rows go through the model. The others have no gradient, and count only in
    the denominators: each as a row, and with its tokens if it is among the `counted`.
    """
    settings = model.role.training
    assert settings
    tokens = batch.row_sums(batch.mask)
    first_epoch = []
    for members in mini_batch_masks(batch, settings):
        totals = Totals(
            int(tokens[members & counted].sum()), int(np.count_nonzero(tokens[members]))
        )
        first_epoch.append(MiniBatch(batch.where(members & computed), totals))
    # The first epoch needs no shuffling, since the prompts came in a random order.
    steps = list(first_epoch)
    seed = request_seed(f"{model.role.seed}/{model.name}", int(batch.groups[0]))
    random = np.random.default_rng(seed)
    for _ in range(settings.ppo_epochs - 1):
        order = random.permutation(len(first_epoch))
        steps += [first_epoch[index] for index in order] if settings.shuffle else first_epoch
    return steps
