"""The protocol that every inference engine implements, with its requests and completions."""

import hashlib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from rollout.batch import Array, Finish
from rollout.engines.constraints import Constraint
from rollout.image_input import ImageInput
from rollout.kept_sets import UNRESTRICTED

if TYPE_CHECKING:
    from torch import Tensor

    from rollout.engines.running import RunningRequest

Part = Literal["weights", "kv_cache"]
"""A part of an engine's device memory that can be woken by itself."""
MAX_TOP_LOG_PROBS = 20


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters of a request.

    The model's own generation config adds nothing to them.
    """

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    context_length: int | None = None
    """The limit on the tokens of prompt and response together."""
    is_trained: bool = True
    """Whether an update may read the responses. Otherwise no kept sets are recorded."""
    top_log_probs: int = 0
    """How many of the likeliest tokens at each position an episode's row records."""
    adapter: str | None = None
    """The folder of a peft adapter, or None for the base model. What a path holds never changes."""


@dataclass(frozen=True)
class Request:
    """A prompt for an engine to complete once."""

    id: int
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    seed: int
    image_inputs: tuple[ImageInput, ...] = ()
    used_tokens: int = 0
    """How much of `sampling.max_tokens` it may not use, such as what earlier turns have used."""
    seed_stream: str = ""
    """The name from which its seeds after a pause derive."""
    stop: tuple[str, ...] = ()
    """Texts that end the response. `ResumableRequests` looks for them, and an engine does not."""
    streams: bool = False
    """Whether its new tokens are delivered after each step, as a `PAUSED` completion."""
    constraint: Constraint | None = None
    """The form that the response must have."""
    top_log_probs: int = 0
    """How many of the likeliest tokens to report at each position, up to `MAX_TOP_LOG_PROBS`."""
    resumed_tokens: int = 0
    """How many of the last `prompt_ids` it sampled before a pause. Its constraint covers them."""
    keeps_seed: bool = False
    """Whether it keeps its seed after a pause. The engine then skips the numbers it has drawn."""

    def seed_after(self, tokens: int) -> int:
        """Return a new seed with which to go on after this many tokens."""
        return seed_of(f"{self.seed_stream}/{tokens}")

    @property
    def needs_kept_sets(self) -> bool:
        """Whether the trainer must be told which tokens the sampler could choose from."""
        sampling = self.sampling
        is_restricted = sampling.top_p < 1 or sampling.top_k > 0 or self.constraint is not None
        return is_restricted and sampling.is_trained and sampling.temperature > 0

    @property
    def max_tokens(self) -> int:
        """The most tokens that this request may still generate."""
        limit, context = self.sampling.max_tokens - self.used_tokens, self.sampling.context_length
        return min(limit, context - len(self.prompt_ids)) if context else limit


def seed_of(name: str) -> int:
    """Return the seed that a name stands for.

    It is a hash, so that similar names get unrelated seeds.
    """
    # The shift keeps it within a signed 64-bit integer.
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest()) >> 1


@dataclass(frozen=True)
class Completion:
    """The tokens that an engine generated for the request with this `id`."""

    id: int
    token_ids: list[int]
    """The generated tokens, including the stop token if one was sampled."""
    log_probs: list[float]
    """The log-probs after constraint, temperature, top-k and top-p.

    Greedy sampling applies only the constraint.
    """
    finish: Finish
    versions: list[int] = field(default_factory=list)
    """The version of the weights that sampled each token."""
    routed_experts: Array | None = None
    """The recorded choices at all positions but the last, as [positions, blocks, choices]."""
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    """For each token, if requested, the log-probs of the likeliest tokens by id, the best first.

    They come from the same distribution as `log_probs`, and leave out what could not be sampled.
    """
    kept_sets: list[bytes] = field(default_factory=list)
    """For each token, if its request `needs_kept_sets`, the set that it was drawn from."""
    error: str | None = None
    """Why the request's constraint or adapter could not be used. Such a completion is no reply."""

    def part(self, start: int, end: int | None = None) -> "Completion":
        """Return a copy with only these tokens, and without the choices of experts."""
        columns: dict[str, Any] = {name: getattr(self, name)[start:end] for name in PER_TOKEN}
        return replace(self, routed_experts=None, **columns)

    def first(self, count: int, prompt_length: int) -> "Completion":
        """Return what this would be if its request had ended after `count` tokens."""
        choices = self.routed_experts
        kept_choices = None if choices is None else choices[: prompt_length + count - 1]
        return replace(self.part(0, count), routed_experts=kept_choices)

    @staticmethod
    def joined(parts: Sequence["Completion"]) -> "Completion":
        """Return consecutive parts as one that ends like the last, without experts' choices."""
        last = parts[-1]
        whole = Completion(last.id, [], [], last.finish, error=last.error)
        # A run may have been resumed with another top-p, so that only some parts have kept sets.
        # The same goes for the likeliest tokens.
        has_sets = any(part.kept_sets for part in parts)
        has_top = any(part.top_log_probs for part in parts)
        for part in parts:
            for name in PER_TOKEN:
                getattr(whole, name).extend(getattr(part, name))
            if has_sets and not part.kept_sets:
                whole.kept_sets.extend([UNRESTRICTED] * len(part.token_ids))
            if has_top and not part.top_log_probs:
                whole.top_log_probs.extend({} for _ in part.token_ids)
        return whole


PER_TOKEN = ("token_ids", "log_probs", "versions", "top_log_probs", "kept_sets")
"""The lists of a `Completion` that have a value for each token, or none at all."""


class Engine(Protocol):
    """An inference engine that is stepped from outside. It starts awake and without weights."""

    version: int | None
    """The version of its weights, or None before the first load and after each sleep."""
    uses_checkpoint_names: bool
    """Whether `load` takes tensors as checkpoint files name them, and not as transformers does."""
    working_bytes: float
    """The most memory that running requests add to what it holds whenever it is awake."""

    def add(self, request: Request) -> None:
        """Queue a request."""

    def step(self) -> list[Completion]:
        """Advance the requests, and return those that have just ended."""

    def running(self, ids: Collection[int]) -> list["RunningRequest"]:
        """Return those of these requests that have sampled a token and not ended.

        They are the engine's own objects, which its next step changes.
        """

    def abort(self, ids: Sequence[int]) -> None:
        """Drop these requests. To keep their tokens, read them from `running` first."""

    def load(self, weights: Iterable[tuple[str, "Tensor"]], version: int) -> None:
        """Replace every weight. A missing weight is an error.

        Running requests go on with their KV cache. Later requests reuse nothing that older weights
        have computed.
        """

    def clear_prefix_cache(self) -> None:
        """Forget the prefixes of earlier requests."""

    def sleep(self) -> None:
        """Release the device's memory, and with it the weights. No request may be running."""

    def wake(self, part: Part) -> None:
        """Allocate memory again: first for the weights, then for the KV cache."""


def require_weights(engine: Engine) -> int:
    """Return the version of the engine's weights, or raise if it holds none."""
    if engine.version is None:
        raise RuntimeError("The engine holds no weights: they must be loaded after each sleep.")
    return engine.version


def require_all_loaded(missing: set[str]) -> None:
    """Raise if a weight sync has left any parameter `missing`."""
    if missing:
        raise RuntimeError(
            f"The weight sync left out {len(missing)} parameter(s), such as {sorted(missing)[:5]}."
        )
