"""Write your own training loop: `forward_backward`, `optim_step`, `sample` and `save`."""

import atexit
import itertools
import math
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from tandem.errors import UserError
from tandem.futures import Future
from tandem.inputs import Inputs, Settings
from tandem.session_process import SessionProcess
from tandem_internal.session_values import (
    MAIN,
    Adam,
    NewAdapter,
    Output,
    Row,
    Sample,
    SampleSettings,
    Tokens,
)

Folder = str | os.PathLike[str]
Loss = str | Callable[..., Any]
"""The name of a loss, or a function of one row's log-probs and columns."""


class FrozenPolicy:
    """Weights that can be sampled and asked for log-probs. Each call returns a future at once."""

    def __init__(self, process: SessionProcess, weights: str | Path | None) -> None:
        self._process = process
        self._weights = weights

    def sample(
        self,
        prompt: Tokens | Sequence[Mapping[str, Any]],
        n: int = 1,
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        stop: str | Sequence[str] = (),
        stop_ids: Sequence[int] | None = None,
        seed: int | None = None,
        top_log_probs: int = 0,
    ) -> Future[list[Sample]]:
        """Draw `n` responses to token ids or to a chat's messages, after all earlier steps."""
        stop = [stop] if isinstance(stop, str) else stop
        settings = SampleSettings(
            n, max_tokens, temperature, top_p, top_k, stop, stop_ids, seed, top_log_probs
        )
        return self._process.call("sample", self._weights, prompt, settings)

    def forward(
        self, rows: Iterable[Row], loss: Loss | None = None, *, top_k: int = 0, **options: Any
    ) -> Future[Output]:
        """Compute the rows' log-probs, and a loss if one is given, without a gradient."""
        return self._process.call("forward", self._weights, list(rows), loss, options, top_k)


class Policy(FrozenPolicy):
    """Weights that train, with their own gradient and optimizer. Calls take effect in order."""

    def forward_backward(self, rows: Iterable[Row], loss: Loss, **options: Any) -> Future[Output]:
        """Add the gradient of the loss, which is a sum over the rows and their tokens."""
        return self._process.call("forward_backward", self._weights, list(rows), loss, options)

    def optim_step(
        self,
        lr: float,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        grad_clip: float | None = 1.0,
    ) -> Future[dict[str, float]]:
        """Apply the gradient with AdamW. The result has its `grad_norm` before clipping."""
        beta1, beta2 = map(float, betas)
        max_norm = math.inf if grad_clip is None else float(grad_clip)
        adam = Adam(float(lr), (beta1, beta2), float(eps), float(weight_decay), max_norm)
        return self._process.call("optim_step", self._weights, adam)

    def save(self, folder: Folder, *, optimizer: bool = True) -> Future[None]:
        """Write a folder that transformers loads or, for an adapter, peft."""
        return self._process.call("save", self._weights, _absolute(folder), optimizer)

    def load(self, folder: Folder, *, optimizer: bool = True) -> Future[None]:
        """Take the weights of a saved folder. Without its optimizer, Adam starts anew."""
        return self._process.call("load", self._weights, _absolute(folder), optimizer)


class Adapter(Policy):
    """A further adapter on a session's base model."""

    def close(self) -> None:
        """Free its memory, after the calls that it has been given."""
        self._process.call("remove", self._weights, True).result()


class Session(Policy):
    """A model on one device or a Ray cluster. It trains whole or, with `model.lora_rank`, by LoRA.

    The constructor returns once the workers have started. Use it in a `with` block.
    """

    def __init__(self, settings: Settings = ()) -> None:
        with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
            super().__init__(SessionProcess(Inputs(Path(folder), settings).arguments), MAIN)
        self._adapter_numbers = itertools.count(1)
        atexit.register(self.close)  # A script's last `save` must not be lost.

    @cached_property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer."""
        from transformers.dynamic_module_utils import init_hf_modules  # It is slow to import.

        init_hf_modules()  # The class may be among a model's own code.
        return pickle.loads(self._process.call("tokenizer", None).result())

    def frozen(self, folder: Folder | None = None) -> FrozenPolicy:
        """Under LoRA, return the base model, or a saved adapter whose folder does not change."""
        return FrozenPolicy(self._process, None if folder is None else _absolute(folder))

    def new_adapter(self, rank: int | None = None, *, alpha: float | None = None) -> Adapter:
        """Under LoRA, add an adapter. By default it has the shape of the session's own."""
        if not (first := self._process.first_adapter):
            raise UserError("This session trains the whole model. Set model.lora_rank.")
        number = next(self._adapter_numbers)
        shape = NewAdapter(
            first.rank if rank is None else rank,
            first.alpha if alpha is None else float(alpha),
            first.seed + number,
        )
        self._process.call("create", name := f"adapter {number}", shape).result()
        return Adapter(self._process, name)

    def close(self) -> None:
        """Wait for all calls but samples, stop the workers, and raise any error that is unread."""
        atexit.unregister(self.close)
        self._process.finish(waits=True, raises=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, *_: object) -> None:
        atexit.unregister(self.close)
        # After Ctrl-C nothing is waited for. After an error, an earlier `save` still completes.
        has_succeeded = not error or (isinstance(error, SystemExit) and not error.code)
        self._process.finish(waits=kind is not KeyboardInterrupt, raises=has_succeeded)


def _absolute(folder: Folder) -> Path:
    return Path(folder).expanduser().absolute()
