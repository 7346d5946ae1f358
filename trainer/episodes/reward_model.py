"""Put exchanges to a reward model, in its own template and tokens."""

import itertools
import logging
from collections.abc import Sequence

import numpy as np

from config.errors import StopError, first_line
from config.schema import REWARD_MODEL, Config
from rollout.batch import Array, Batch, shared_length
from rollout.models.meta_model import read_architecture
from rollout.tokenizer import Tokenizer
from trainer.cluster.workers import Workers
from trainer.data.encoding import truncate
from trainer.data.examples import Example
from trainer.models import frozen_models

log = logging.getLogger("tandem")


class RewardModelScorer:
    def __init__(self, config: Config, workers: Workers) -> None:
        own, folder = config.reward.reward_model, frozen_models(config)["reward"].folder()
        self._workers = workers
        self._tokenizer = Tokenizer(folder, own.model)
        self._pad_id = read_architecture(folder, own.model).get_text_config().pad_token_id
        self._limit = own.max_length or workers.facts["reward"].context
        self._has_warned = False

    def score(self, examples: Sequence[Example], responses: Sequence[str]) -> Array:
        """Neighbours that answer the same example share the tokens of its prompt."""
        texts = [self._render(example, response) for example, response in zip(examples, responses, strict=True)]
        encoded = zip(examples, map(self._fitted, self._tokenizer.encode_rendered(texts)), strict=True)
        rows = []
        for _, pairs in itertools.groupby(encoded, lambda pair: id(pair[0])):
            cut = max(shared_length(group := [ids for _, ids in pairs]), 1)
            rows += [(ids[:cut], [*ids[cut:], 0]) for ids in group]  # One more token, to carry the score.
        batch = Batch.of_rows(rows)
        last = np.zeros(len(batch.mask), dtype=bool)
        last[batch.offsets[1:] - 1] = True
        return self._workers.add_rewards(batch.with_columns(mask=last)).rewards[last]

    def _render(self, example: Example, response: str) -> str:
        reply = {"role": "assistant", "content": self._tokenizer.as_text(response)}
        try:
            return self._tokenizer.render([*example.messages, reply], asks_reply=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise StopError(
                f"{example.place}: the reward model's chat template fails: {first_line(error)}. Mend the row, or set "
                f"{REWARD_MODEL}.custom_chat_template."
            ) from None

    def _fitted(self, ids: list[int]) -> list[int]:
        while len(ids) > 1 and ids[-1] == self._pad_id:  # transformers reads the last token that is no padding.
            ids.pop()
        if not self._limit or len(ids) <= self._limit:
            return ids
        if not self._has_warned:
            log.warning(
                "warning: An exchange has %d tokens, and the reward model reads %d (%s.max_length), so the middle of "
                "such exchanges is cut.",
                len(ids),
                self._limit,
                REWARD_MODEL,
            )
        self._has_warned = True
        return truncate(ids, self._limit, "middle")
