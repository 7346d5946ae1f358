"""KTO, which learns from single replies that are labelled good or bad."""

from collections import defaultdict
from functools import partial

import numpy as np
import torch

from config.log import log
from config.schema import Config
from rollout.batch import Batch
from trainer.algorithms.base import Setup
from trainer.algorithms.registry import register_algorithm
from trainer.algorithms.starting_model import StartingLogProbs
from trainer.algorithms.supervised import SupervisedAlgorithm
from trainer.cluster.models import Models
from trainer.cluster.update_metrics import Pass
from trainer.data.preferences import PreferenceSet
from trainer.data.prompts import PromptSet
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.checkpoint import Progress
from workers.losses.aggregation import Totals
from workers.losses.preference import is_rejected, kto_loss

BALANCED = 1, 4 / 3
"""The range that KTO's authors advise for the good rows' total weight over the bad rows'."""


@register_algorithm("kto")
class Kto(SupervisedAlgorithm):
    """The KTO step. The KL is estimated over the whole batch, so no split changes it."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._config = config.preference
        self._reference = StartingLogProbs(self.actor)
        self._max_length = config.data.max_length

    def use_starting_weights(self, setup: Setup, start: Progress) -> None:
        if len(setup.training_rows):
            self._check_balance(setup.training_rows.first)
        self._reference.compute(setup, start, self._mismatched)

    def forward_backward(self, batch: Batch, meter: Meter) -> Pass:
        kl = self._estimate_kl(batch)
        loss = partial(kto_loss, config=self._config, kl=kl)
        done = self.actor.forward_backward(self._with_reference(batch), loss, values="log_probs")
        meter |= _means("train", [self._by_row(done.rows, kl)])
        return done

    def validate(self, setup: Setup, step: int) -> Metrics:
        parts = []
        for batch in self.validation_batches(setup):
            scored = self.actor.forward(self._with_reference(batch), values="log_probs")
            parts.append(self._by_row(scored, self._estimate_kl(batch)))
        return _means("val", parts)

    def _with_reference(self, batch: Batch) -> Batch:
        return batch.with_columns(extras={"reference": self._reference.of(batch)})

    def _estimate_kl(self, batch: Batch) -> float:
        """Return the mean log-ratio of replies to other prompts, or 0 if that is more."""
        scored = self.actor.forward(self._mismatched(batch), values="log_probs")
        log_ratios = scored.row_sums(scored.values) - self._reference.of(scored)
        return max(0.0, float(log_ratios.mean()))

    def _mismatched(self, batch: Batch) -> Batch:
        """Give each prompt the reply of the example before it, or that pair's same side."""
        earlier = (batch.groups - 1) % len(batch.prompts)
        first = np.searchsorted(batch.groups, earlier)
        last = np.searchsorted(batch.groups, earlier, side="right") - 1
        replies = batch.only().take(np.where(is_rejected(batch), last, first))
        replies = replies.with_columns(prompts=batch.prompts, ids=batch.ids)
        positions = np.arange(len(replies.mask)) - replies.spread(replies.offsets[:-1])
        room = self._max_length - batch.prompt_lengths
        return replies.keep_tokens(positions < replies.spread(room))

    def _by_row(self, scored: Batch, kl: float) -> dict[str, list[float]]:
        """Return each metric's values, for the rows to which it applies."""
        outputs = {"log_probs": torch.from_numpy(scored.values)}
        loss = kto_loss(outputs, scored, Totals.of(scored), self._config, kl).value
        log_probs = scored.row_sums(scored.values)
        rewards = self._config.beta * (log_probs - scored.extras["reference"])
        is_bad = is_rejected(scored)
        right_way = np.where(is_bad, -1, 1) * np.sign(rewards - self._config.beta * kl)
        return {
            "loss": [float(loss)] * len(scored),
            "kl": [kl] * len(scored),
            "accuracy": list((right_way + 1) / 2),
            "chosen_reward": list(rewards[~is_bad]),
            "rejected_reward": list(rewards[is_bad]),
            "chosen_log_prob": list(log_probs[~is_bad]),
            "rejected_log_prob": list(log_probs[is_bad]),
        }

    def _check_balance(self, rows: PromptSet) -> None:
        assert isinstance(rows, PreferenceSet)
        good, bad = rows.label_counts()
        if not (good and bad):
            log.warning(
                "warning: Every training row is labelled %s. If that is not meant, check the "
                "column of data.label_key.",
                "good" if good else "bad",
            )
            return
        even = self._config.undesirable_weight * bad / good
        least, most = (even * factor for factor in BALANCED)
        # The tolerance lets the rounded figures of the message pass.
        if not 0.99 * least <= self._config.desirable_weight <= 1.01 * most:
            log.warning(
                "warning: There are %d good and %d bad rows, so one kind outweighs the other. Set "
                "preference.desirable_weight between %.3g and %.3g.",
                *(good, bad, least, most),
            )


def _means(split: str, parts: list[dict[str, list[float]]]) -> Metrics:
    values: dict[str, list[float]] = defaultdict(list)
    for part in parts:
        for name, column in part.items():
            values[name] += column
    means = {name: float(np.mean(column)) for name, column in values.items() if column}
    if {"chosen_reward", "rejected_reward"} <= means.keys():
        means["margin"] = means["chosen_reward"] - means["rejected_reward"]
    return {f"{split}/{name}": mean for name, mean in means.items()}
