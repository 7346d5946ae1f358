"""A sequence classifier behind a URL, which gives its raw score for token ids."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

import msgspec

from config.errors import StopError
from config.schema import REWARD_MODEL, RequestConfig, RewardModelConfig
from rollout.tokenizer import Tokenizer
from trainer.served.identity import chosen_model, vocabulary_difference
from trainer.served.server import Check, RefusedError, Server

TRIAL_TEXTS = ["Two and two make four.", "No, never", "?"]


class _Scores(msgspec.Struct):
    probs: list[float]


class _Usage(msgspec.Struct):
    prompt_tokens: int


class _Classification(msgspec.Struct):
    data: tuple[_Scores]
    usage: _Usage


class ServedClassifier:
    """The reward model on its server. `tokenizer` is the one in its `model_path`."""

    def __init__(
        self,
        config: RewardModelConfig,
        tokenizer: Tokenizer,
        limits: RequestConfig,
        wait_s: float,
        check: Check = lambda: None,
    ) -> None:
        self._server = server = Server(REWARD_MODEL, config, limits, f"{REWARD_MODEL}.requests")
        self._tokenizer, self._check = tokenizer, check
        paths = config.model_path, str(tokenizer.folder)
        self._card = chosen_model(server, server.models(wait_s, check), paths)
        self.context = self._card.max_model_len

    def submit(self, ids: list[int], use_activation: bool = False) -> Future[float]:
        """Start on one conversation. By default, vLLM would put its score through a sigmoid."""
        body = {
            "model": self._card.id,
            "input": ids,
            "add_special_tokens": False,
            "use_activation": use_activation,
        }
        return self._server.submit("/classify", body, partial(_read, len(ids)))

    def results(self, futures: Sequence[Future[float]]) -> list[float]:
        return self._server.results(futures, self._check)

    def problems(self, max_length: int | None, has_activation: bool) -> Iterator[str]:
        """Yield each reason why its scores would not be those of the model in `model_path`."""
        label = self._server.label
        if max_length and self.context and max_length > self.context:
            yield (
                f"{label} reads {self.context} tokens, and {REWARD_MODEL}.max_length is "
                f"{max_length}. Lower that, or raise the server's --max-model-len."
            )
        if difference := vocabulary_difference(self._server, self._card.id, self._tokenizer):
            yield (
                f"{label} has another vocabulary than {REWARD_MODEL}.model_path: {difference}. "
                "Name the model that it serves."
            )
            return
        trials = self._tokenizer.encode_rendered(TRIAL_TEXTS)
        try:
            raw = self.results([self.submit(ids) for ids in trials])
            squashed = self.results([self.submit(ids, use_activation=True) for ids in trials])
        except RefusedError as error:
            raise StopError(
                f"{error} Serve a sequence classifier, with --runner pooling."
            ) from None
        is_unchanged = all(map(partial(math.isclose, abs_tol=0.01), raw, squashed))
        if has_activation and is_unchanged and all(0 <= score <= 1 for score in raw):
            yield (
                f"{label} gives probabilities even with use_activation=false, and a reward is the "
                "raw score. Serve the model with vLLM 0.32 or later."
            )


def _read(length: int, content: bytes) -> float:
    answer = msgspec.json.decode(content, type=_Classification)
    [scores] = answer.data
    if answer.usage.prompt_tokens != length:
        raise ValueError(f"it has read {answer.usage.prompt_tokens} of {length} tokens")
    if len(scores.probs) != 1 or not math.isfinite(scores.probs[0]):
        raise ValueError(f"it has the scores {scores.probs}, and not one finite number")
    return scores.probs[0]
