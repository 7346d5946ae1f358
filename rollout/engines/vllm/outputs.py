"""Collect what vLLM's scheduler returns, in plain lists.

vLLM's own output processor builds a dict and an object for each token, which costs more than
scheduling it does.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from vllm.v1.engine import FinishReason

from rollout.batch import Finish
from rollout.engines.base import Completion
from rollout.engines.running import RunningRequest
from rollout.engines.vllm.kept_sets import bitmaps_in
from rollout.kept_sets import encode_sets

FINISH_REASONS = {FinishReason.STOP: Finish.STOP, FinishReason.LENGTH: Finish.LENGTH}


class Outputs:
    """The unfinished requests of an engine. This takes the place of vLLM's output processor."""

    def __init__(self) -> None:
        self.request_states: dict[str, RunningRequest] = {}
        """The requests by the names under which vLLM knows them."""
        self.needing_kept_sets = 0
        """How many of them need kept sets."""
        self._names: dict[int, str] = {}
        self._numbers = itertools.count()

    def open(self, state: RunningRequest) -> str:
        """Return a new name for a request.

        Its id may have been aborted with a step still in flight.
        """
        name = self._names[state.request.id] = f"{next(self._numbers):012d}"
        self.request_states[name] = state
        self.needing_kept_sets += state.needs_kept_sets
        return name

    def close(self, ids: Iterable[int]) -> list[str]:
        """Forget those of these requests that are open, and return their names, oldest first."""
        names = sorted(
            self._names.pop(request_id) for request_id in ids if request_id in self._names
        )
        for name in names:
            self.needing_kept_sets -= self.request_states.pop(name).needs_kept_sets
        return names

    def running(self, ids: Iterable[int]) -> list[RunningRequest]:
        """Return those of these requests that are open and have a token."""
        states = (self.request_states[self._names[key]] for key in ids if key in self._names)
        return [state for state in states if state.tokens.token_ids]

    def take(self, outputs: list[Any], version: int) -> list[Completion]:
        """Add the outputs of a step on this version of the weights, and return what has ended.

        They are still open. vLLM does not know yet that those with an error have ended.
        """
        # A request that was aborted may still have an output from a step in flight.
        known = [
            (state, output)
            for output in outputs
            if (state := self.request_states.get(output.request_id))
        ]
        if self.needing_kept_sets:
            _add_kept_sets(known)
        ended = []
        for state, output in known:
            _add_tokens(state, output, version)
            if state.error:
                ended.append(state.completion(Finish.STOP))
            elif (reason := output.finish_reason) is not None:
                if reason not in FINISH_REASONS:
                    raise RuntimeError(
                        f"vLLM ended request {state.request.id} with the reason {str(reason)!r}."
                    )
                ended.append(state.completion(FINISH_REASONS[reason]))
        return ended


def _add_tokens(state: RunningRequest, output: Any, version: int) -> None:
    """Read an output, whose log-probs are the sampled token's and then those of the likeliest."""
    scored = output.new_logprobs
    for position, token in enumerate(output.new_token_ids):
        state.add_token(token, scored.logprobs.item(position, 0), version)
        if state.request.top_log_probs:
            log_probs = scored.logprobs[position, 1:].tolist()
            token_ids = scored.logprob_token_ids[position, 1 : 1 + len(log_probs)].tolist()
            state.add_top_log_probs(token_ids, log_probs)
    if output.routed_experts is not None:
        state.routed_experts.append(output.routed_experts)


def _add_kept_sets(known: list[tuple[RunningRequest, Any]]) -> None:
    """Encode the sets of a whole step at once, which is much quicker than one by one."""
    states, bitmaps = [], []
    for state, output in known:
        if state.needs_kept_sets and output.new_token_ids:
            states += [state] * len(output.new_token_ids)
            bitmaps.append(bitmaps_in(output.new_logprobs))
    if states:
        for state, kept in zip(states, encode_sets(np.concatenate(bitmaps)), strict=True):
            state.add_kept_set(kept)
