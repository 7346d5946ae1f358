"""Train a reward model: a sequence classifier that scores the chosen side above the rejected."""

from dataclasses import replace
from typing import Any

import numpy as np

from config.schema import ACTOR_ROLE, MODEL, Config
from rollout.batch import Array, Batch
from rollout.models.classifier import padding_id
from trainer.algorithms.pairs import PairAlgorithm
from trainer.algorithms.registry import register_algorithm
from trainer.cluster.models import Models
from trainer.data.preferences import RewardPairSet
from trainer.data.prompts import PromptSet
from trainer.data.scoring_template import scoring_template
from workers.losses.preference import RewardModelLoss, is_rejected
from workers.roles import Roles


@register_algorithm("rm")
class RewardModelling(PairAlgorithm):
    """The reward model's step. Each row ends in one trained token, which carries its score."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self.loss = RewardModelLoss(config.preference)
        self._padding_id = padding_id(self.actor.role.tokenizer().backend)

    @classmethod
    def roles(cls, config: Config) -> Roles:
        actor = super().roles(config)[ACTOR_ROLE]
        return {ACTOR_ROLE: replace(actor, kind="reward", learns_turn_end=False)}

    @classmethod
    def settings_from_data(cls, rows: PromptSet) -> dict[str, Any]:
        """Give the export the form that it has learnt from, in which RL then shows it replies."""
        assert isinstance(rows, RewardPairSet)
        template = scoring_template(rows) if len(rows) else None
        return {f"{MODEL}.custom_chat_template": template} if template else {}

    def for_loss(self, pairs: Batch) -> tuple[Batch, Array]:
        margins = np.where(is_rejected(pairs), 0, pairs.extras["margin"])
        return self._without_padding(pairs), margins

    def _without_padding(self, pairs: Batch) -> Batch:
        """Drop the padding token from each row's end, since transformers scores the one before.

        In many tokenizers, it is the end-of-sequence token too.
        """
        kept = np.ones(len(pairs.token_ids), dtype=bool)
        for tokens, own in zip(pairs.split(pairs.token_ids), pairs.split(kept), strict=True):
            last_real = np.flatnonzero(tokens[:-1] != self._padding_id).max(initial=-1)
            own[last_real + 1 : -1] = False
        return pairs.keep_tokens(kept)
