"""Read the adapter that a request names, for an engine."""

from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from rollout.engines.adapters import Updates
from rollout.models.linear_layers import adaptable_layers
from workers.models.adapter_files import StoredAdapter
from workers.models.adapter_fit import fitted


class SnapshotReader:
    """It checks peft folders against a model, which may be on the meta device."""

    def __init__(self, network: Any, max_rank: int) -> None:
        self._network, self._max_rank = network, max_rank
        self._sizes = adaptable_layers(network)

    def read(self, folder: str) -> Updates:
        """Return an adapter in fp32, or raise a UserError that says why it cannot be sampled."""
        try:
            # A whole path is never taken for a name on the hub.
            return self._updates(StoredAdapter(str(Path(folder).absolute())))
        except UserError as error:
            raise UserError(str(error).removeprefix("lora_adapter_path: ")) from None
        except Exception as error:  # The settings in its config may have any type.
            raise UserError(f"{folder} is damaged ({first_line(error)}). Save it again.") from None

    def _updates(self, stored: StoredAdapter) -> Updates:
        if stored.head:
            raise stored.wrong_model_error("it is a reward model's")
        updates = {}
        for layer, factors in fitted(stored, self._network, self._sizes, []).items():
            (inputs, outputs), rank = self._sizes[layer], factors.rank
            if (factors.down.shape, factors.up.shape) != ((rank, inputs), (outputs, rank)):
                raise stored.wrong_model_error(
                    f"its {layer} is not of rank {rank} with {inputs} inputs and {outputs} outputs"
                )
            if rank > self._max_rank:
                raise UserError(
                    f"{stored.folder} has the rank {rank}, and the engine has room for "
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
