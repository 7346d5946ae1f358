"""Score conversations with a reward model, in its own chat template and tokens."""

import itertools
from collections.abc import Sequence

import numpy as np

from config.errors import StopError, first_line
from config.log import warn_once
from config.schema import REWARD_MODEL
from rollout.batch import Array, Batch, shared_length
from trainer.cluster.model import Model
from trainer.data.encoding import truncate
from trainer.data.examples import Example


class RewardModelScorer:
    """A scorer that sends each prompt and response through the reward model on the workers."""

    def __init__(self, model: Model, max_length: int | None) -> None:
        self._model = model
        self._tokenizer = model.role.tokenizer()
        self._pad_id = model.role.architecture().get_text_config().pad_token_id
        self._limit = max_length or model.info.context

    def score(self, examples: Sequence[Example], responses: Sequence[str]) -> Array:
        """Return a score for each response.

        Consecutive responses to one example share the tokens of its prompt.
        """
        texts = list(map(self._render, examples, responses))
        token_ids = map(self._fitted, self._tokenizer.encode_rendered(texts))
        encoded = zip(examples, token_ids, strict=True)
        rows = []
        for _, pairs in itertools.groupby(encoded, lambda pair: id(pair[0])):
            group = [ids for _, ids in pairs]
            cut = max(shared_length(group), 1)
            # One more token carries the score.
            rows += [(ids[:cut], [*ids[cut:], 0]) for ids in group]
        batch = Batch.of_rows(rows)
        last = np.zeros(len(batch.mask), dtype=bool)
        last[batch.offsets[1:] - 1] = True
        return self._model.forward(batch.with_columns(mask=last), rewards="values").rewards[last]

    def _render(self, example: Example, response: str) -> str:
        reply = {"role": "assistant", "content": self._tokenizer.escape_special_tokens(response)}
        try:
            return self._tokenizer.render([*example.messages, reply], add_generation_prompt=False)
        except Exception as error:  # A template is a program, and may raise anything.
            raise StopError(
                f"{example.location}: the reward model's chat template fails: {first_line(error)}. "
                f"Fix the row, or set {REWARD_MODEL}.custom_chat_template."
            ) from None

    def _fitted(self, ids: list[int]) -> list[int]:
        # transformers reads the last token that is no padding.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        if not self._limit or len(ids) <= self._limit:
            return ids
        warn_once(
            "reward model",
            "warning: A conversation has %d tokens, and the reward model reads %d (%s.max_length), "
            "so the middle of such conversations is cut.",
            len(ids),
            self._limit,
            REWARD_MODEL,
        )
        return truncate(ids, self._limit, "middle")
