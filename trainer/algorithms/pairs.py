"""What DPO and reward models share: a step and a validation on pairs of rows.

A batch holds each pair's chosen row and then its rejected one.
"""

from abc import abstractmethod
from collections import Counter
from dataclasses import replace

import numpy as np
import torch

from config.schema import ACTOR_ROLE, Config
from rollout.batch import Array, Batch
from trainer.algorithms.base import Setup
from trainer.algorithms.roles import actor_role
from trainer.algorithms.supervised import SupervisedAlgorithm
from trainer.cluster.update_metrics import Pass
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from workers.losses.aggregation import Totals
from workers.losses.preference import (
    PairLoss,
    Pairs,
    is_rejected,
    lead,
    reply_mask,
    with_both_sides,
)
from workers.roles import Roles


class PairAlgorithm(SupervisedAlgorithm):
    """An algorithm whose loss compares the two sides of each pair."""

    loss: PairLoss

    @classmethod
    def roles(cls, config: Config) -> Roles:
        return {ACTOR_ROLE: replace(actor_role(config), compares_pairs=True)}

    @abstractmethod
    def for_loss(self, pairs: Batch) -> tuple[Batch, Array]:
        """Return the rows as the model is to see them, and the `Pairs.reference` of each."""

    def forward_backward(self, batch: Batch, meter: Meter) -> Pass:
        pairs = self._with_columns(batch)
        # A pair that no micro-batch can hold needs a pass of its own first.
        is_divided = self.actor.divided_groups(pairs)
        if is_divided.any():
            divided = self._forward(pairs.take(is_divided))
            sums = np.full(len(pairs), np.nan)
            sums[is_divided] = divided.row_sums(divided.values * reply_mask(divided))
            pairs = with_both_sides(pairs, sums=sums)
        meter["train/divided_pairs"] = is_divided.sum() / 2
        totals = _totals(pairs)
        done = self.actor.forward_backward(pairs, self.loss, totals, values=self.loss.output)
        meter |= {f"train/{name}": value for name, value in self._metrics(done.rows).items()}
        return done

    def validate(self, setup: Setup, step: int) -> Metrics:
        sums: Counter[str] = Counter()
        for batch in self.validation_batches(setup):
            metrics = self._metrics(self._forward(self._with_columns(batch)))
            sums.update({name: value * len(batch) / 2 for name, value in metrics.items()})
        return {f"val/{name}": total / len(setup.validation_rows) for name, total in sums.items()}

    def _with_columns(self, batch: Batch) -> Batch:
        pairs, reference = self.for_loss(batch)
        unknown = np.full(len(pairs), np.nan)
        lengths = pairs.row_sums(reply_mask(pairs))
        return with_both_sides(pairs, sums=unknown, lengths=lengths, reference=reference)

    def _forward(self, pairs: Batch) -> Batch:
        return self.actor.forward(pairs, values=self.loss.output)

    def _metrics(self, scored: Batch) -> Metrics:
        """Return means over whole pairs, which hold the model's output in `values`."""
        output = torch.from_numpy(scored.values)
        pairs = Pairs.of(output, scored)
        rewards = self.loss.rewards(pairs)
        margins = lead(rewards)
        columns = {
            "loss": self.loss({self.loss.output: output}, scored, _totals(scored)).value,
            # A tie counts as half, so a model that cannot tell the sides apart is at 50%.
            "accuracy": (margins.sign() + 1) / 2,
            "margin": margins,
            "chosen_reward": rewards[:, 0],
            "rejected_reward": rewards[:, 1],
        }
        if self.loss.output == "log_probs":
            columns |= {"chosen_log_prob": pairs.sums[:, 0], "rejected_log_prob": pairs.sums[:, 1]}
        return {name: float(column.mean()) for name, column in columns.items()}


def _totals(pairs: Batch) -> Totals:
    """Count the rows, and the tokens of the chosen ones, over which ORPO averages."""
    return Totals(int(pairs.row_sums(pairs.mask)[~is_rejected(pairs)].sum()), len(pairs))
