"""Collect what vLLM's scheduler returns, in plain lists.

vLLM's own output processor builds a dict and an object for each token, which costs more than scheduling it does.
"""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from vllm.v1.engine import FinishReason

from rollout.batch import Array, Finish
from rollout.engines.base import Completion

FINISH_REASONS = {FinishReason.STOP: Finish.STOP, FinishReason.LENGTH: Finish.LENGTH}


@dataclass(slots=True)
class RequestState:
    """What a request has sampled so far."""

    id: int
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    routed_experts_chunks: list[Array] = field(default_factory=list)

    @property
    def tokens(self) -> Completion:
        return Completion(self.id, self.token_ids, self.log_probs, Finish.PAUSED, self.versions)

    def completion(self, finish: Finish) -> Completion:
        choices = np.concatenate(self.routed_experts_chunks) if self.routed_experts_chunks else None
        if choices is not None and choices.dtype == np.uint16:  # torch has few operations for that type.
            choices = choices.view(np.int16)
        return Completion(self.id, self.token_ids[:], self.log_probs[:], finish, self.versions[:], choices)


class Outputs:
    """The unfinished requests of an engine. This takes the place of vLLM's output processor."""

    def __init__(self) -> None:
        self.request_states: dict[str, RequestState] = {}
        """The requests by the names under which vLLM knows them."""
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def open(self, request_id: int) -> str:
        """Return a new name for a request. Its id may have been aborted with a step still in flight."""
        name = self._names[request_id] = f"{next(self._numbers):012d}"
        self.request_states[name] = RequestState(request_id)
        return name

    def close(self, ids: Iterable[int]) -> list[str]:
        """Forget those of these requests that are unfinished, and return their names, the oldest first."""
        names = sorted(self._names.pop(request_id) for request_id in ids if request_id in self._names)
        for name in names:
            del self.request_states[name]
        return names

    def states(self, ids: Iterable[int]) -> list[RequestState]:
        """Return the states of those of these requests that are unfinished."""
        return [self.request_states[self._names[request_id]] for request_id in ids if request_id in self._names]

    def take(self, outputs: list[Any], version: int) -> list[Completion]:
        """Add the outputs of a step that ran on this version of the weights, and return the requests that it ended."""
        ended = []
        for output in outputs:
            if not (state := self.request_states.get(output.request_id)):
                continue
            for position, token in enumerate(output.new_token_ids):
                state.token_ids.append(token)
                state.log_probs.append(output.new_logprobs.logprobs.item(position, 0))
                state.versions.append(version)
            if output.routed_experts is not None:
                state.routed_experts_chunks.append(output.routed_experts)
            if (reason := output.finish_reason) is not None:
                if reason not in FINISH_REASONS:
                    raise RuntimeError(f"vLLM ended request {state.id} with the reason {str(reason)!r}.")
                ended.append(state.completion(FINISH_REASONS[reason]))
        self.close(completion.id for completion in ended)
        return ended
