"""Score conversations with a reward model, in its own chat template and tokens."""

import itertools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from config.errors import StopError, first_line
from config.log import warn_once
from config.schema import REWARD_MODEL, RewardModelConfig
from rollout.batch import Array, Batch, shared_length
from rollout.models.files import model_folder
from rollout.models.meta_model import context_window, read_architecture
from rollout.tokenizer import Tokenizer
from trainer.cluster.model import Model
from trainer.data.encoding import truncate
from trainer.data.examples import Example
from trainer.served.classifier import ServedClassifier
from trainer.served.server import Check


class RewardModelScorer:
    """A scorer that sends each prompt and response through the reward model on the workers."""

    def __init__(self, model: Model, max_length: int | None) -> None:
        self._model = model
        limit = max_length or model.info.context
        self._inputs = RewardModelInputs(model.role.tokenizer(), model.role.architecture(), limit)

    def score(self, examples: Sequence[Example], responses: Sequence[str]) -> Array:
        """Return a score for each response.

        Consecutive responses to one example share the tokens of its prompt.
        """
        encoded = zip(examples, self._inputs.encode(examples, responses), strict=True)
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


class ServedRewardModel:
    """A scorer that sends the same tokens to a server, and need not wait for its answer."""

    def __init__(self, config: RewardModelConfig, check: Check) -> None:
        folder = model_folder(config.model_path, f"{REWARD_MODEL}.model_path", weights=False)
        tokenizer, limits = Tokenizer(folder, config.model), config.requests
        architecture = read_architecture(folder, config.model)
        self._model = ServedClassifier(config, tokenizer, limits, limits.startup_timeout_s, check)
        contexts = context_window(architecture.get_text_config()), self._model.context
        limit = config.max_length or min(filter(None, contexts), default=None)
        self._inputs = RewardModelInputs(tokenizer, architecture, limit)

    def begin(self, examples: Sequence[Example], responses: Sequence[str]) -> list[Future[float]]:
        return list(map(self._model.submit, self._inputs.encode(examples, responses)))

    def finish(
        self,
        examples: Sequence[Example],
        responses: Sequence[str],
        begun: Sequence[Future[float] | None],
    ) -> list[float]:
        """Return a score for each response, whether or not its request has begun."""
        rows = zip(examples, responses, begun, strict=True)
        futures = [future or self.begin([example], [text])[0] for example, text, future in rows]
        return self._model.results(futures)


class RewardModelInputs:
    """The tokens that a reward model reads, of which there are at most `limit`."""

    def __init__(self, tokenizer: Tokenizer, architecture: Any, limit: int | None) -> None:
        self._tokenizer = tokenizer
        self._pad_id = architecture.get_text_config().pad_token_id
        self._limit = limit

    def encode(self, examples: Sequence[Example], responses: Sequence[str]) -> list[list[int]]:
        texts = list(map(self._render, examples, responses))
        return list(map(self._fitted, self._tokenizer.encode_rendered(texts)))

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
