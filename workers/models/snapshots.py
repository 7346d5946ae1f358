"""Read the adapter that a request names, for an engine."""

from typing import Any

from config.errors import UserError
from rollout.engines.adapters import Updates
from rollout.models.linear_layers import adaptable_layers
from workers.models.adapter_files import StoredAdapter
from workers.models.adapter_fit import linear_factors, reading_adapter


class SnapshotReader:
    """It checks peft folders against a model, which may be on the meta device."""

    def __init__(self, network: Any, max_rank: int) -> None:
        self._network, self._max_rank = network, max_rank
        self._sizes = adaptable_layers(network)

    def read(self, folder: str) -> Updates:
        """Return an adapter in fp32, or raise a UserError that says why it cannot be sampled."""
        with reading_adapter(folder) as stored:
            return self._updates(stored)

    def _updates(self, stored: StoredAdapter) -> Updates:
        updates = {}
        for layer, factors in linear_factors(stored, self._network, self._sizes).items():
            if factors.rank > self._max_rank:
                raise UserError(
                    f"{stored.folder} has the rank {factors.rank}, and the engine has room for "
                    f"{self._max_rank}. Raise session.max_rank."
                )
            # The copy does not depend on the file, which safetensors maps into memory.
            down, up = factors.down.float().clone(), factors.up.float() * factors.scaling
            if not (down.sum() + up.sum()).isfinite():
                raise UserError(
                    f"{stored.folder} has weights that are not finite, in {layer}. Go back to an "
                    "earlier state, and lower the learning rate."
                )
            updates[layer] = down, up
        return updates
