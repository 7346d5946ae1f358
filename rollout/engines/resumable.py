"""Requests that outlast an engine's sleep and its changes of weights.

A pause aborts them and keeps their tokens. They then go on as longer prompts, so nothing that older weights have
cached is ever read, and each token's log-prob is exactly that of the version which sampled it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from rollout.batch import Array, Finish
from rollout.engines.base import Completion, Engine, Request, require_weights, seed_of

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class RequestChanges:
    """The changes to a replica's requests before its next step."""

    added: list[tuple[Request, Completion | None]]
    """The new requests, each with the tokens that an earlier run has sampled for it."""
    cancelled: list[int]

    def __bool__(self) -> bool:
        return bool(self.added or self.cancelled)


class ResumableRequests:
    """The unfinished requests of one rollout. Every rank of a replica has its own copy, and makes the same calls."""

    def __init__(self, engine: Engine, decode: Decode | None = None) -> None:
        self.sampled_tokens = 0
        """The number of tokens that the engine has handed back."""
        self.so_far: dict[int, Completion] = {}
        """What each request had sampled at its last pause."""
        self._engine, self._decode = engine, decode
        self._requests: dict[int, Request] = {}
        self._outside_engine: list[int] = []
        self._version = 0

    def __len__(self) -> int:
        return len(self._requests)

    def apply(self, changes: RequestChanges) -> None:
        for request, earlier in changes.added:
            self._requests[request.id] = request
            self.so_far[request.id] = earlier or Completion(request.id, [], [], Finish.PAUSED)
            self._outside_engine.append(request.id)
        if cancelled := self._requests.keys() & changes.cancelled:
            self._abort(sorted(cancelled.difference(self._outside_engine)))
            self._outside_engine = [waiting for waiting in self._outside_engine if waiting not in cancelled]
            for request_id in cancelled:
                self._remove(request_id)

    def step(self) -> list[Completion]:
        """Advance all requests, and return those that have just ended, with all their tokens."""
        self._version, ended = require_weights(self._engine), []
        waiting, self._outside_engine = self._outside_engine, []
        for request in map(self._continuation, waiting):
            if request.max_tokens > 0:
                self._engine.add(request)
            else:  # A resumed run has lowered the limit.
                ended.append(Completion(request.id, [], [], Finish.LENGTH))
        ended += self._engine.step()
        ended += self._stopped()
        for completion in ended:
            self._extend(completion)
        return [self._remove(completion.id) for completion in ended]

    def pause(self) -> None:
        """Take all requests out of the engine. The next step puts them back, the oldest first."""
        self._abort(sorted(self._requests.keys() - self._outside_engine))
        self._outside_engine = list(self._requests)

    def _stopped(self) -> list[Completion]:
        """End the requests whose newest tokens complete one of their stop texts."""
        watched = {request.id: request.stop for request in self._requests.values() if request.stop}
        if not (watched and self._decode):
            return []
        stopped = []
        for request_id, token_ids in self._engine.sampled(watched).items():
            count = max(len(text.encode()) for text in watched[request_id]) + 1  # A token has a byte or more.
            ending = self._decode([*self.so_far[request_id].token_ids[-count:], *token_ids[-count:]][-count:])
            if any(text in ending for text in watched[request_id]):
                stopped.append(request_id)
        return (
            [replace(completion, finish=Finish.STOP) for completion in self._engine.abort(stopped)] if stopped else []
        )

    def _abort(self, ids: list[int]) -> None:
        for completion in self._engine.abort(ids) if ids else ():
            self._extend(completion)

    def _continuation(self, request_id: int) -> Request:
        request, sampled = self._requests[request_id], self.so_far[request_id].token_ids
        if not sampled:
            return request
        # With its first seed, the request would draw the same random numbers again.
        seed, used_tokens = seed_of(f"{request.seed_stream}/{len(sampled)}"), request.used_tokens + len(sampled)
        return replace(request, prompt_ids=(*request.prompt_ids, *sampled), seed=seed, used_tokens=used_tokens)

    def _extend(self, new: Completion) -> None:
        old, count = self.so_far[new.id], len(new.token_ids)
        versions = old.versions + [self._version] * count
        token_ids, log_probs = old.token_ids + new.token_ids, old.log_probs + new.log_probs
        self.so_far[new.id] = Completion(new.id, token_ids, log_probs, new.finish, versions, _routed_experts(old, new))
        self.sampled_tokens += count

    def _remove(self, request_id: int) -> Completion:
        del self._requests[request_id]
        return self.so_far.pop(request_id)


def _routed_experts(old: Completion, new: Completion) -> Array | None:
    """Return the choices of a request that has gone on. An earlier position keeps those that sampled from it."""
    if new.routed_experts is None:
        return None if new.token_ids else old.routed_experts
    if old.routed_experts is not None:
        end = len(new.routed_experts) - len(new.token_ids)
        new.routed_experts[end - len(old.routed_experts) : end] = old.routed_experts
    return new.routed_experts
