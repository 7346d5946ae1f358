"""What a session takes and returns. Callers and the driver share these, and need only NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Tokens = Sequence[int] | Array
MAIN = "main"
"""The name of the policy that a session itself trains."""


class AsSampled(NamedTuple):
    """The distribution that a response was drawn from, which its log-probs are to follow."""

    temperature: float = 1.0
    kept_sets: tuple[bytes, ...] = ()
    """With top-p or top-k, the tokens that each one was drawn from."""


class Row:
    """A prompt and a response to train on.

    Each column is one number for the whole response, or one for each of its tokens.
    """

    def __init__(self, prompt: Tokens, response: Tokens, **columns: ArrayLike) -> None:
        self.prompt = prompt
        self.response = response
        self.columns = columns
        self.as_sampled = AsSampled()

    def __len__(self) -> int:
        return len(self.response)

    def __repr__(self) -> str:
        sizes = f"{len(self.prompt)} + {len(self.response)} tokens"
        return f"Row({', '.join([sizes, *self.columns])})"


@dataclass(frozen=True, eq=False)
class Sample:
    """One response that a model has generated."""

    prompt: list[int] = field(repr=False)
    tokens: list[int] = field(repr=False)
    text: str
    log_probs: Array = field(repr=False)
    """The engine's log-prob of each token."""
    is_truncated: bool
    """Whether it has reached the limit on its length."""
    version: int
    """How often the weights that sampled it had changed."""
    top_ids: Array | None = field(default=None, repr=False)
    top_log_probs: Array | None = field(default=None, repr=False)
    """If asked for, those of the likeliest tokens as [tokens, k], padded with minus infinity."""
    as_sampled: AsSampled = field(default=AsSampled(), repr=False)

    def row(self, **columns: ArrayLike) -> Row:
        """Return it as a row, which is scored under the temperature, top-p and top-k it had."""
        own: dict[str, ArrayLike] = {"sampler_log_probs": self.log_probs}
        if self.top_ids is not None and self.top_log_probs is not None:
            own |= {"sampler_top_ids": self.top_ids, "sampler_top_log_probs": self.top_log_probs}
        row = Row(self.prompt, self.tokens, **(own | columns))
        row.as_sampled = self.as_sampled
        return row


@dataclass(frozen=True, eq=False)
class Output:
    """The result of a pass over some rows. Each list has an array for each row."""

    log_probs: list[Array]
    """The log-prob of each response token or, for rows with `targets`, of those."""
    loss: float | None = None
    """The sum over the rows, if the pass had a loss."""
    top_ids: list[Array] | None = None
    top_log_probs: list[Array] | None = None


@dataclass(frozen=True)
class SampleSettings:
    """How the responses to a prompt are drawn."""

    n: int = 1
    max_tokens: int | None = None
    """With None, a response may fill the context."""
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop: Sequence[str] = ()
    """Texts that end a response."""
    stop_ids: Sequence[int] | None = None
    """Tokens that end a response. With None, they are the model's own."""
    seed: int | None = None
    """With None, it follows from the session's seed and the policy's earlier calls."""
    top_log_probs: int = 0
    """How many of the likeliest tokens to report at each position."""


@dataclass(frozen=True)
class Adam:
    """The settings of one step of AdamW."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    grad_clip: float = np.inf


@dataclass(frozen=True)
class NewAdapter:
    """The shape of a LoRA adapter, and the seed of its starting values."""

    rank: int
    alpha: float
    seed: int = 0
    attention: bool = True
    mlp: bool = True
    head: bool = False
