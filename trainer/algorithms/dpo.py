"""Direct preference optimization and its relatives on pairs: IPO, SimPO and ORPO."""

from dataclasses import replace

import numpy as np

from config.schema import Config
from rollout.batch import Array, Batch, objects
from trainer.algorithms.base import Setup
from trainer.algorithms.pairs import PairAlgorithm
from trainer.algorithms.registry import register_algorithm
from trainer.algorithms.starting_model import StartingLogProbs
from trainer.cluster.models import Models
from trainer.storage.checkpoint import Progress
from workers.losses.preference import IN_REPLY, PAIR_LOSSES, is_rejected


@register_algorithm("dpo")
class Dpo(PairAlgorithm):
    """The step of every loss that trains a language model on pairs."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._config = config.preference
        self.loss = PAIR_LOSSES[self._config.loss](self._config)
        self._reference = StartingLogProbs(self.actor)

    def use_starting_weights(self, setup: Setup, start: Progress) -> None:
        if self._config.has_reference:
            self._reference.compute(setup, start)

    def for_loss(self, pairs: Batch) -> tuple[Batch, Array]:
        if self._config.has_reference:
            return pairs, self._reference.of(pairs)
        if self._config.loss == "orpo":
            pairs = with_chosen_prompts_trained(pairs)
        return pairs, np.zeros(len(pairs))


def with_chosen_prompts_trained(pairs: Batch) -> Batch:
    """Move all but a prompt's first token into its rows, and train the chosen one on all of it.

    The prefix tree still computes the prompt once.
    """
    moved = [pairs.prompts[group_id].token_ids[1:] for group_id in pairs.groups.tolist()]
    places = np.repeat(pairs.offsets[:-1], list(map(len, moved)))
    unmarked = {
        name: np.insert(column, places, 0)
        for name in ("mask", "forks", "restarts")
        if (column := getattr(pairs, name)) is not None
    }
    longer = pairs.with_columns(
        prompts={
            group_id: replace(prompt, token_ids=prompt.token_ids[:1])
            for group_id, prompt in pairs.prompts.items()
        },
        lengths=pairs.lengths + pairs.prompt_lengths - 1,
        token_ids=np.insert(pairs.token_ids, places, np.concatenate(moved)),
        **unmarked,
    )
    return longer.with_columns(
        mask=longer.mask | longer.spread(~is_rejected(pairs)),
        extras={IN_REPLY: objects(longer.split(longer.mask))},
    )
