"""A session's policies by name, and what each verb does to one. Only the main thread is here."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.schema import Config
from rollout.engines.vllm.lora_support import obstacle_to_head_adapters
from tandem_internal.session_values import MAIN, Adam, NewAdapter, Output, Row
from trainer.cluster.adapters import Adapters
from trainer.cluster.models import Models
from trainer.cluster.policies import FrozenPolicy, FullPolicy, Policy
from trainer.session.rows import batch_of_rows, output_columns, output_of
from workers.losses.summed import summed_loss

Weights = str | Path | None
"""A policy's name, the folder of a saved adapter, or None for the base model."""
Loss = str | Callable[..., Any]
MOST_TOP_TOKENS = 256
NEEDS_LORA = "This session trains the whole model, so it has {}. Set model.lora_rank."


class NamedPolicies:
    """The whole model under the name `MAIN`, or any number of adapters."""

    def __init__(self, config: Config, models: Models, vocab_size: int, engine: str) -> None:
        self._config = config
        self._vocab_size = vocab_size
        self._adapters = Adapters(models) if config.model.uses_lora else None
        self._policies: Mapping[str, Policy] = (
            self._adapters.by_name if self._adapters else {MAIN: FullPolicy(models)}
        )
        architecture = models.actor.role.architecture()
        self._obstacle_to_heads = engine == "vllm" and obstacle_to_head_adapters(architecture)
        self._failed_passes: dict[str, str] = {}
        """For each policy whose gradient lacks a pass, why that pass has failed."""

    def policy(self, name: str) -> Policy:
        if name not in self._policies:
            raise UserError("This adapter has been removed, or could not be created.")
        return self._policies[name]

    def adapters(self, lacking: str = "no adapters") -> Adapters:
        if not self._adapters:
            raise UserError(NEEDS_LORA.format(lacking))
        return self._adapters

    def create(self, name: str, adapter: NewAdapter) -> None:
        adapters = self.adapters()
        self._require_shape(adapter.rank, adapter.head)
        adapters.create(name, adapter)

    def remove(self, name: str) -> None:
        self._failed_passes.pop(name, None)
        if name in self._policies:
            self.adapters().remove(name)

    def forward(
        self,
        weights: Weights,
        rows: Sequence[Row],
        loss: Loss | None,
        options: Mapping[str, Any],
        top_k: int,
    ) -> Output:
        policy = self._policy_of(weights)
        most = min(MOST_TOP_TOKENS, self._vocab_size)
        if not (isinstance(top_k, int) and 0 <= top_k <= most):
            raise UserError(f"top_k is {top_k!r:.20}. It must be from 0 to {most}.")
        if options and loss is None:
            raise UserError(f"{', '.join(options):.100}: only a loss takes options. Name one.")
        batch = batch_of_rows(rows, self._vocab_size, self._config.context_length)
        summed = None if loss is None else summed_loss(loss, dict(options), batch)
        scored = policy.forward(batch, top_k, **output_columns(batch, summed, top_k))
        return output_of(scored, summed, top_k)

    def forward_backward(
        self, name: str, rows: Sequence[Row], loss: Loss, options: Mapping[str, Any]
    ) -> Output:
        policy = self.policy(name)
        try:
            batch = batch_of_rows(rows, self._vocab_size, self._config.context_length)
            summed = summed_loss(loss, dict(options), batch)
            scored = policy.forward_backward(batch, summed, **output_columns(batch, summed))
            output = output_of(scored, summed)
            if not math.isfinite(output.loss or 0):
                raise UserError(
                    f"The loss is {output.loss}. Look for huge values in the rows' columns."
                )
            return output
        except UserError as error:
            # The step may be queued already, and must not apply only a part of its gradient.
            self.invalidate_gradient(name, str(error))
            raise

    def optim_step(self, name: str, adam: Adam) -> dict[str, float]:
        policy = self.policy(name)
        try:
            if why := self._failed_passes.pop(name, None):
                raise UserError(
                    f"No step was taken, since a pass has failed. Its gradient is dropped. {why}"
                )
            return policy.optim_step(adam)
        except UserError:
            policy.drop_gradient()  # The next passes may be queued, and are of another step.
            raise

    def invalidate_gradient(self, name: str, why: str) -> None:
        if name in self._policies:
            self._failed_passes.setdefault(name, why)

    def save(self, name: str, folder: Path, with_optimizer: bool) -> None:
        self.policy(name).save(folder, with_optimizer)

    def load(self, name: str, folder: Path, with_optimizer: bool) -> None:
        if self._adapters:
            self.require_usable(folder)
            self._adapters.load(name, folder, with_optimizer)
        else:
            self.policy(name).load(folder, with_optimizer)
        self._failed_passes.pop(name, None)

    def require_usable(self, folder: Path | None) -> None:
        """Raise unless this is the base model, or an adapter of it that the engines can run."""
        adapters = self.adapters("no frozen copies")
        if folder:
            saved = adapters.frozen(folder)
            self._require_shape(saved.rank, saved.has_head)

    def _policy_of(self, weights: Weights) -> FrozenPolicy:
        if isinstance(weights, str):
            return self.policy(weights)
        return self.adapters("no frozen copies").frozen(weights)

    def _require_shape(self, rank: int, has_head: bool) -> None:
        if has_head and self._obstacle_to_heads:
            raise UserError(self._obstacle_to_heads)
        most = self._config.session.max_rank or 0
        if not (isinstance(rank, int) and 0 < rank <= most):
            raise UserError(
                f"The adapter's rank is {rank!r:.20}. It must be from 1 to the {most} of "
                "session.max_rank."
            )
