"""What a request has sampled since it entered an engine. Both engines keep it in this form."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rollout.batch import Array, Finish
from rollout.engines.base import Completion, Request
from rollout.engines.grammars import Guide

# Shorter sets than this are not worth a look-up.
SHARED_SET_BYTES = 256


class RunningRequest:
    """A request with its tokens so far."""

    def __init__(self, request: Request, guide: Guide | None = None) -> None:
        self.request, self.guide = request, guide
        self.needs_kept_sets = request.needs_kept_sets
        self.tokens = Completion(request.id, [], [], Finish.PAUSED)
        self.routed_experts: list[Array] = []
        self._large_sets: dict[bytes, bytes] = {}

    @property
    def error(self) -> str | None:
        return self.guide.error if self.guide else None

    def add_token(self, token: int, log_prob: float, version: int) -> None:
        self.tokens.token_ids.append(token)
        self.tokens.log_probs.append(log_prob)
        self.tokens.versions.append(version)

    def add_kept_set(self, kept: bytes) -> None:
        # A grammar allows the same tokens at most places of a string, and one object serves for
        # all.
        is_large = len(kept) > SHARED_SET_BYTES
        self.tokens.kept_sets.append(self._large_sets.setdefault(kept, kept) if is_large else kept)

    def add_top_log_probs(self, token_ids: Sequence[int], log_probs: Sequence[float]) -> None:
        """Note as many of the likeliest tokens as were asked for. They come with the best first."""
        best = list(zip(token_ids, log_probs, strict=True))[: self.request.top_log_probs]
        self.tokens.top_log_probs.append({token: value for token, value in best if value > -np.inf})

    def completion(self, finish: Finish = Finish.PAUSED) -> Completion:
        """Return a copy of all that it has so far."""
        choices = np.concatenate(self.routed_experts) if self.routed_experts else None
        # torch has few operations for uint16.
        if choices is not None and choices.dtype == np.uint16:
            choices = choices.view(np.int16)
        return replace(self.tokens.part(0), finish=finish, routed_experts=choices, error=self.error)
