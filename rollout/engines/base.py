"""What every engine offers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from rollout.batch import Finish, ImageInput

if TYPE_CHECKING:
    from torch import Tensor

Part = Literal["weights", "kv_cache"]


@dataclass(frozen=True)
class Sampling:
    """All that decides how tokens are drawn. The model's own generation settings add nothing."""

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    context_length: int | None = None
    """Limit on prompt plus response."""
    may_pause: bool = False
    """Whether the tokens so far are wanted if the request is aborted."""


@dataclass(frozen=True)
class Request:
    id: int
    prompt_ids: tuple[int, ...]
    sampling: Sampling
    seed: int
    image_inputs: tuple[ImageInput, ...] = ()
    spent: int = 0
    """Of the response's tokens, by the episode's earlier turns."""

    @property
    def max_tokens(self) -> int:
        limit, context = self.sampling.max_tokens - self.spent, self.sampling.context_length
        return min(limit, context - len(self.prompt_ids)) if context else limit


@dataclass(frozen=True)
class Completion:
    id: int
    token_ids: list[int]
    """With the stop token, if one was drawn."""
    log_probs: list[float]
    """Under the distribution that was sampled: after temperature and cuts, or the model's own if greedy."""
    finish: Finish


class Engine(Protocol):
    """An engine starts awake and without weights."""

    version: int | None
    """The version of the weights it holds. None before the first load and after each sleep."""
    uses_checkpoint_names: bool
    """Whether `load` takes tensors as files name them, rather than as transformers holds them."""
    working_bytes: float
    """The most that it allocates while requests run, beyond what it holds whenever it is awake."""

    def add(self, request: Request) -> None: ...

    def step(self) -> list[Completion]:
        """Advance the requests, and return those that have just ended."""

    def abort(self, ids: Sequence[int]) -> list[Completion]:
        """Returns what those that may pause have written so far."""

    def load(self, weights: Iterable[tuple[str, "Tensor"]], version: int) -> None:
        """Replace every weight and forget what was cached. A missing weight is an error."""

    def sleep(self) -> None:
        """Give up the device's memory, and with it the weights. No request may be running."""

    def wake(self, part: Part) -> None:
        """Take memory back: first for the weights, then for the cache."""


def require_weights(engine: Engine) -> int:
    if engine.version is None:
        raise RuntimeError("The engine holds no weights: they must be loaded after each sleep.")
    return engine.version


def require_all_loaded(missing: set[str]) -> None:
    if missing:
        raise RuntimeError(f"The weight sync left out {len(missing)} parameter(s), such as {sorted(missing)[:5]}.")
