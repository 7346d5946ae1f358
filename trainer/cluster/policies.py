"""`Policy`, the driver's handle on weights that a session trains: the whole actor, or an adapter.

- Losses are sums, so any number of passes add up until `optim_step`. The calls of other policies
  and generation may come between them.
- A bad call raises `UserError`, and leaves the workers and every other policy as they were. The
  caller checks what depends on the session's limits: the rows, `top_k` and an adapter's rank.
- The workers' side is `PolicyWorker`.
"""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from config.errors import DivergedError, UserError
from rollout.batch import Batch
from rollout.episodes import request_seed
from tandem_internal.session_values import Adam
from trainer.cluster.models import Models
from trainer.storage.policy_folder import require_loadable, saving_policy
from workers.losses.aggregation import Totals
from workers.losses.objectives import LossFunction
from workers.optim.learner import BackwardOrder
from workers.policies import FailedCall, Key

SMALLEST, LARGEST = 1e-37, 1e30
"""The range of a setting that the workers compute with, which stays clear of the ends of fp32."""
AFTER_DIVERGENCE = "Load a saved state, and go on with a lower learning rate."
NOT_FINITE = f"The log-probs are NaN or infinite. {AFTER_DIVERGENCE}"


class FrozenPolicy:
    """Weights that give the log-probs of rows. Keywords name columns, as those of `Model` do."""

    def __init__(self, models: Models, key: Key = None) -> None:
        self._actor = models.actor
        self._group = models.worker_group
        self._key = key
        self._has_gradient = False

    @property
    def key(self) -> Key:
        """What the workers know these weights by."""
        return self._key

    def forward(self, batch: Batch, top_k: int = 0, **columns: str) -> Batch:
        """Return the batch with new columns. `top_k` sizes `top_ids` and `top_log_probs`."""
        work = self._actor.plan(self._actor.inputs(batch, columns), self._has_gradient)
        arguments = self._actor.for_all_ranks(self.key, columns, top_k)
        return self._joined(batch, self._group.policy_forward(work, *arguments), columns)

    def _joined(self, batch: Batch, answers: Any, columns: dict[str, str]) -> Batch:
        try:
            return self._actor.joined(batch, answers, columns)
        except DivergedError:
            raise UserError(NOT_FINITE) from None


class Policy(FrozenPolicy, ABC):
    """Weights that train, with their gradient and their optimizer."""

    def __init__(self, models: Models, key: Key = None) -> None:
        super().__init__(models, key)
        self.version = 0
        """How often the weights have changed, by a step or a load."""
        self._passes = 0
        self._non_finite_weight: str | None = None

    def forward_backward(self, batch: Batch, loss: LossFunction, **columns: str) -> Batch:
        """Add the gradient of the loss. If that fails, the earlier passes' is dropped too."""
        seed = request_seed(f"{self._actor.role.seed}/policy", self._passes)
        order = BackwardOrder(loss, Totals.of(batch), columns, seed)
        arguments = self._actor.for_all_ranks(self.key, order)
        self._passes += 1
        self._has_gradient = True
        try:
            work = self._actor.plan(batch, is_update=True)
            answers = self._group.policy_forward_backward(work, *arguments)
            raise_failure(answers)
            return self._joined(batch, answers, columns)
        except UserError:
            self.drop_gradient()
            raise

    def optim_step(self, adam: Adam) -> dict[str, float]:
        """Clip and apply the gradient. One that is not finite is dropped, and changes nothing."""
        _require_usable(adam)
        if not self._has_gradient:
            raise UserError("There is no gradient to apply. Call forward_backward first.")
        self._has_gradient = False
        report = self._group.policy_step(self.key, adam)[0]
        if not math.isfinite(norm := report.grad_norms[-1]):
            raise UserError(
                f"The {report.fault or 'gradient is NaN, infinite or huge'}, so the step is left "
                "out and the gradient dropped. Look for huge values in the rows' columns."
            )
        self._note_change(report.non_finite_weight)
        self.require_finite_weights()
        return {"grad_norm": norm}

    def drop_gradient(self) -> None:
        self._group.drop_gradient(self.key)
        self._has_gradient = False

    def save(self, folder: Path, with_optimizer: bool) -> None:
        """Write a folder, which appears once it is complete. It replaces an earlier policy."""
        self.require_finite_weights()
        with saving_policy(folder.absolute(), with_optimizer) as partial:
            answer = self._write(partial, with_optimizer)[0]
            if isinstance(answer, FailedCall):
                raise UserError(f"{folder} is not saved. {answer.reason}")

    def load(self, folder: Path, with_optimizer: bool) -> None:
        """Take a folder's weights, and its optimizer state or a new one. The gradient is dropped.

        If that fails, nothing has changed.
        """
        require_loadable(folder, with_optimizer)
        self._read(folder.absolute(), with_optimizer)
        self.drop_gradient()
        self._note_change()

    def require_finite_weights(self) -> None:
        """Raise if the last step has diverged. Huge weights can still give finite log-probs."""
        if name := self._non_finite_weight:
            raise UserError(f"A step has made {name} NaN, infinite or huge. {AFTER_DIVERGENCE}")

    @abstractmethod
    def _write(self, folder: Path, with_optimizer: bool) -> list[FailedCall | None]: ...

    @abstractmethod
    def _read(self, folder: Path, with_optimizer: bool) -> None: ...

    def _note_change(self, non_finite_weight: str | None = None) -> None:
        self.version += 1
        self._non_finite_weight = non_finite_weight


class FullPolicy(Policy):
    """The whole actor. Its folder is a Hugging Face model."""

    def _write(self, folder: Path, with_optimizer: bool) -> list[FailedCall | None]:
        return self._group.save_model(folder, with_optimizer)

    def _read(self, folder: Path, with_optimizer: bool) -> None:
        raise_failure(self._group.load_model(folder, with_optimizer))

    def _note_change(self, non_finite_weight: str | None = None) -> None:
        super()._note_change(non_finite_weight)
        self._actor.version = self.version


def raise_failure(answers: list[Any]) -> None:
    """Raise `UserError` if the workers have answered that a call has failed."""
    if isinstance(answers[0], FailedCall):
        raise UserError(answers[0].reason)


def _require_usable(adam: Adam) -> None:
    """Refuse the settings with which a step would give NaN, or would move uphill."""
    beta1, beta2 = adam.betas
    rules = [
        ("lr", 0 <= adam.lr <= LARGEST, f"from 0 to {LARGEST}"),
        ("betas", 0 <= beta1 < 1 and 0 <= beta2 < 1, "at least 0 and below 1"),
        ("eps", SMALLEST <= adam.eps <= LARGEST, f"from {SMALLEST} to {LARGEST}"),
        ("weight_decay", 0 <= adam.weight_decay <= LARGEST, f"from 0 to {LARGEST}"),
        ("grad_clip", adam.grad_clip > 0, "above 0"),
    ]
    for name, is_kept, rule in rules:
        if not is_kept:
            raise UserError(f"Adam's {name} must be {rule}, not {getattr(adam, name)}.")
