"""Follow the constraints of requests with llguidance, which says what tokens may come next."""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from config.errors import first_line
from rollout.batch import Array
from rollout.engines.base import Request
from rollout.engines.constraints import cause_in, grammar_of
from rollout.kept_sets import WORD_BITS

if TYPE_CHECKING:
    from rollout.tokenizer import Tokenizer


class Guide:
    """One request's place in its grammar.

    It never raises. After an `error` it allows every token, and the engine ends the request.
    """

    def __init__(self, matcher: Any, vocab_size: int, error: str | None = None) -> None:
        self.error = error
        self._matcher = matcher
        self._words = math.ceil(vocab_size / WORD_BITS)

    def next_bitmap(self) -> Array:
        """Return a bit for each token that may come next, in 32-bit words."""
        if self._matcher:
            bitmap = np.frombuffer(self._matcher.compute_bitmask(), np.int32)[: self._words]
            if not self._matcher.is_error() and bitmap.any():
                return bitmap
            self._give_up()
        return np.full(self._words, -1, np.int32)

    def accept(self, token_ids: Sequence[int]) -> None:
        """Move past sampled tokens. If stop tokens are ignored, whatever follows one is free."""
        for token in token_ids:
            if not self._matcher:
                return
            if self._matcher.is_stopped():  # The reply was complete, so this is its stop token.
                self._matcher = None
            elif not self._matcher.consume_token(token):
                self._give_up()

    def _give_up(self) -> None:
        cause = cause_in(self._matcher.get_error()) or "the model has no token that can come next"
        self._matcher, self.error = None, cause


class Grammars:
    """The maker of guides for one model. It loads nothing until a request has a constraint."""

    def __init__(self, tokenizer: "Tokenizer", vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._vocabulary = functools.cache(self._read_vocabulary)

    def guide(self, request: Request) -> Guide | None:
        """Return the guide of a request with a constraint, past what it sampled before a pause."""
        if request.constraint is None:
            return None
        try:
            from llguidance import LLMatcher

            vocabulary, special_tokens = self._vocabulary(request.sampling.stop_ids)
            grammar = grammar_of(request.constraint, special_tokens)
            matcher = LLMatcher(vocabulary, grammar, log_level=0)
        except Exception as error:
            # Each kind of tokenizer that llguidance cannot read fails in its own way.
            return self.refusal(first_line(error))
        if matcher.is_error():
            return self.refusal(cause_in(matcher.get_error()))
        guide = Guide(matcher, self._vocab_size)
        guide.accept(request.prompt_ids[len(request.prompt_ids) - request.resumed_tokens :])
        return guide

    def refusal(self, cause: str) -> Guide:
        """Return a guide that makes its request end with this error."""
        return Guide(None, self._vocab_size, cause)

    def _read_vocabulary(self, stop_ids: tuple[int, ...]) -> tuple[Any, dict[str, int]]:
        """Return llguidance's tokenizer, with the ids of the tokens that it takes for no text."""
        from llguidance.hf import from_tokenizer

        backend = self._tokenizer.backend
        # The model may have more logits than the tokenizer has tokens, or fewer.
        size = max(self._vocab_size, max(backend.get_vocab().values()) + 1)
        vocabulary = from_tokenizer(backend, size, list(stop_ids or self._tokenizer.stop_ids))
        added = backend.added_tokens_decoder.items()
        special = {token.content: key for key, token in added if vocabulary.is_special_token(key)}
        return vocabulary, special
