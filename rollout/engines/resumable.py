"""Requests that outlast an engine's sleep and its changes of weights.

A pause aborts them and keeps their tokens. They then go on as longer prompts, which are prefilled
again. An engine that stays awake can instead hold them, with their KV cache, while its weights
change. Either way, each token has the version of the weights, and the log-prob, with which it was
sampled.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from rollout.batch import Array, Finish
from rollout.engines.base import Completion, Engine, Request, require_weights
from rollout.engines.stop_texts import Decode, StopTexts


@dataclass(frozen=True)
class RequestChanges:
    """The changes to a replica's requests before its next step."""

    added: list[tuple[Request, Completion | None]]
    """The new requests, each with the tokens that an earlier run has sampled for it."""
    cancelled: list[int]

    def __bool__(self) -> bool:
        return bool(self.added or self.cancelled)


class ResumableRequests:
    """The unfinished requests of one rollout.

    Every rank of a replica has its own copy, and makes the same calls.
    """

    def __init__(
        self, engine: Engine, decode: Decode | None = None, keeps_kv_cache: bool = False
    ) -> None:
        self.sampled_tokens = 0
        """The number of tokens that the engine has handed back."""
        self.so_far: dict[int, Completion] = {}
        """What each request had sampled when it was last paused or held."""
        self._engine, self._keeps_kv_cache = engine, keeps_kv_cache
        self._stop_texts = StopTexts(decode or (lambda _: ""))
        self._requests: dict[int, Request] = {}
        self._before_engine: dict[int, Completion] = {}
        """For each request that is in the engine, what it had sampled when it entered."""
        self._streamed: dict[int, int] = {}
        """For the requests that stream, how many tokens have been handed out since they entered."""

    def __len__(self) -> int:
        return len(self._requests)

    def apply(self, changes: RequestChanges) -> None:
        for request, earlier in changes.added:
            self._requests[request.id] = request
            self.so_far[request.id] = earlier or Completion(request.id, [], [], Finish.PAUSED)
        self._abort(self._before_engine.keys() & changes.cancelled)
        for request_id in self._requests.keys() & changes.cancelled:
            self._remove(request_id)

    def step(self) -> list[Completion]:
        """Advance all requests, and return those that have just ended, with all their tokens."""
        require_weights(self._engine)
        waiting, ended = [], []
        if len(self._before_engine) < len(self._requests):  # Most steps need no search.
            waiting = [key for key in self._requests if key not in self._before_engine]
        for request in map(self._continuation, waiting):
            earlier = self._before_engine[request.id] = self.so_far[request.id]
            if request.max_tokens <= 0:  # A resumed run has lowered the limit.
                ended.append(Completion(request.id, [], [], Finish.LENGTH))
                continue
            self._engine.add(request)
            if request.streams:
                self._streamed[request.id] = 0
            if request.stop:
                self._stop_texts.watch(request.id, request.stop, earlier.token_ids)
        ended += self._engine.step()
        # An engine knows no stop texts, so they are looked for in what this step has added.
        ended += self._stopped()
        for completion in ended:
            self._extend(completion)
        return [self._remove(completion.id) for completion in ended]

    def take_streamed(self) -> list[Completion]:
        """Return the new tokens of the unfinished requests that stream. Call it after each step."""
        if not self._streamed:
            return []
        running = self._engine.running(self._streamed)
        parts = [state.tokens.part(self._streamed[state.request.id]) for state in running]
        for part in parts:
            self._streamed[part.id] += len(part.token_ids)
        return [part for part in parts if part.token_ids]

    def pause(self) -> None:
        """Take all requests out of the engine. The next step puts them back, the oldest first."""
        self._abort(self._before_engine)

    def hold(self) -> None:
        """Bring `so_far` up to date, and get ready for new weights.

        This is a pause, unless the KV cache is kept.
        """
        if not self._keeps_kv_cache:
            self.pause()
            return
        running = self._engine.running(self._before_engine)
        for state in running:
            self._extend(state.completion())
        # Those without a token yet start again, or they could take their prompts from the old
        # weights' prefix cache.
        self._abort(self._before_engine.keys() - {state.request.id for state in running})

    def _stopped(self) -> list[Completion]:
        """End the requests whose newest tokens complete one of their stop texts."""
        if not self._stop_texts.watched:
            return []
        stopped = [
            state.completion(Finish.STOP)
            for state in self._engine.running(self._stop_texts.watched)
            if self._stop_texts.is_complete(state.request.id, state.tokens.token_ids)
        ]
        if stopped:
            self._engine.abort([completion.id for completion in stopped])
        return stopped

    def _abort(self, ids: Collection[int]) -> None:
        if not ids:  # Most steps cancel nothing.
            return
        for state in self._engine.running(ids):
            self._extend(state.completion())
        # Every rank of a replica must abort in the same order, and a set has none.
        self._engine.abort(sorted(ids))
        for request_id in list(ids):
            del self._before_engine[request_id]

    def _continuation(self, request_id: int) -> Request:
        request, sampled = self._requests[request_id], self.so_far[request_id].token_ids
        if not sampled:
            return request
        # The request must not draw the same random numbers again.
        return replace(
            request,
            prompt_ids=(*request.prompt_ids, *sampled),
            seed=request.seed if request.keeps_seed else request.seed_after(len(sampled)),
            used_tokens=request.used_tokens + len(sampled),
            resumed_tokens=len(sampled),
        )

    def _extend(self, new: Completion) -> None:
        """Note all that a request has sampled since it entered the engine."""
        old = self._before_engine[new.id]
        whole = Completion.joined([old, new])
        self.sampled_tokens += len(whole.token_ids) - len(self.so_far[new.id].token_ids)
        self.so_far[new.id] = replace(whole, routed_experts=_routed_experts(old, new))

    def _remove(self, request_id: int) -> Completion:
        del self._requests[request_id]
        self._before_engine.pop(request_id, None)
        self._streamed.pop(request_id, None)
        self._stop_texts.watched.pop(request_id, None)
        return self.so_far.pop(request_id)


def _routed_experts(old: Completion, new: Completion) -> Array | None:
    """Return the choices of a request that has gone on.

    An earlier position keeps those that sampled from it.
    """
    if new.routed_experts is None:
        return None if new.token_ids else old.routed_experts
    if old.routed_experts is not None:
        end = len(new.routed_experts) - len(new.token_ids)
        new.routed_experts[end - len(old.routed_experts) : end] = old.routed_experts
    return new.routed_experts
