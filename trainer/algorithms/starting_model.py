"""The starting model's log-probs of given rows, computed once in place of a reference model.

The actor computes them before it takes a step or loads a checkpoint. They are found by a row's
tokens, and kept in the run folder for a resume.
"""

import hashlib
import time
from collections.abc import Callable
from typing import cast

import numpy as np

from config.log import log
from rollout.batch import Array, Batch
from rollout.image_input import token_keys
from trainer.algorithms.base import Setup
from trainer.algorithms.supervised import GivenRows, in_batches
from trainer.cluster.model import Model
from trainer.console.bars import bar
from trainer.curriculum.order import Order
from trainer.storage.checkpoint import Progress
from trainer.storage.reference_file import KEY_BYTES, read_reference, write_reference

SAVE_INTERVAL_S = 60
# Stored values count as this model's if the probe, computed again, is this close to them.
TOLERANCE = 1e-5
PROBE_TOKENS = 32


class StartingLogProbs:
    """The summed log-prob of each reply under the weights with which the run began."""

    def __init__(self, actor: Model) -> None:
        self._actor = actor
        self._known: dict[bytes, float] = {}

    def of(self, batch: Batch) -> Array:
        return np.array([self._known[key] for key in _keys(batch)])

    def compute(
        self, setup: Setup, start: Progress, variant: Callable[[Batch], Batch] | None = None
    ) -> None:
        """Compute those of the rows that the run has yet to use, and of each batch's `variant`."""
        work = _coming_batches(setup, start, with_repeats=bool(variant))
        folder = setup.folder.path
        began = saved_at = time.monotonic()
        self._known = self._if_of_this_model(read_reference(folder))
        stored = len(self._known)
        try:
            with bar("reference log-probs") as show:
                for number, (rows, numbers) in enumerate(work):
                    show(number / len(work))
                    batch = rows.batch(numbers)
                    self._add(batch)
                    if variant:
                        self._add(variant(batch))
                    if time.monotonic() > saved_at + SAVE_INTERVAL_S:
                        write_reference(self._known, folder)
                        saved_at = time.monotonic()
        finally:
            write_reference(self._known, folder)
        log.info(
            "The reference's log-probs took %.1f s: %s replies were computed, and %s were stored.",
            time.monotonic() - began,
            f"{len(self._known) - stored:,}",
            f"{stored - PROBE_TOKENS:,}",
        )

    def _if_of_this_model(self, stored: dict[bytes, float]) -> dict[bytes, float]:
        """Return the stored values if the model gives the same on a probe, which they then hold.

        That notices whatever changes a model: its files, overrides, adapter or precision.
        """
        probe = Batch.of_rows([([1], range(2, 2 + PROBE_TOKENS))])
        log_probs = self._actor.forward(probe, values="log_probs").values
        found = {number.to_bytes(KEY_BYTES): float(one) for number, one in enumerate(log_probs)}
        earlier = [stored.get(key, np.nan) for key in found]
        return stored if np.allclose(earlier, log_probs, rtol=TOLERANCE) else found

    def _add(self, batch: Batch) -> None:
        unknown = batch.only().where(np.array([key not in self._known for key in _keys(batch)]))
        if len(unknown):
            scored = self._actor.forward(unknown, values="log_probs")
            sums = scored.row_sums(scored.values).tolist()
            self._known.update(zip(_keys(scored), sums, strict=True))


def _coming_batches(
    setup: Setup, start: Progress, with_repeats: bool
) -> list[tuple[GivenRows, list[int]]]:
    """Return the batches of validation and of the steps that are left.

    With the steps' own batches, a resumed or extended run rounds as an unbroken one does.
    """
    config, size = setup.config, setup.config.data.train_batch_size
    held_out = in_batches(len(setup.validation_rows), size)
    work = [(cast(GivenRows, setup.validation_rows.first), rows) for rows in held_out]
    if config.trainer.val_only:
        return work
    order = Order(setup.training_rows.first, config.data, config.trainer, 1, start)
    seen: set[int] = set()
    for step in range(start.step + 1, setup.length.total_steps + 1):
        rows = [group.row for group in order.draw(size, step)]
        if with_repeats or not seen.issuperset(rows):
            work.append((cast(GivenRows, setup.training_rows.first), rows))
            seen.update(rows)
    return work


def _keys(batch: Batch) -> list[bytes]:
    keys = []
    rows = batch.groups.tolist(), batch.split(batch.token_ids), batch.split(batch.mask)
    for group_id, reply, mask in zip(*rows, strict=True):
        prompt = batch.prompts[group_id]
        tokens = token_keys(np.concatenate([prompt.token_ids, reply]), prompt.image_inputs)
        content = tokens.tobytes() + mask.tobytes()
        keys.append(hashlib.blake2b(content, digest_size=KEY_BYTES).digest())
    return keys
