"""One of a rank's models under FSDP2: actor, reference or critic."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoModel
from transformers.core_model_loading import revert_weight_conversion

from config.schema import ModelConfig
from rollout.batch import Batch
from rollout.skeleton import build_skeleton, read_architecture
from workers.attention import choose_kernel
from workers.device import Device
from workers.loading import add_value_head, load_sharded, stored_blocks
from workers.model import PolicyModel, TokenModel, ValueModel
from workers.packing import pack
from workers.probe import check_head, enable_packing, uses_every_layer

FILLER = Batch.of_rows([([0], [0, 0])])
# The share of a device's memory that a whole copy of the weights, or of weights and gradients, may take.
WHOLE_SHARE = 0.1


class ShardedModel:
    """Every method is a collective: all ranks call it, with equally many micro-batches."""

    def __init__(
        self, module: TokenModel, folder: Path, config: ModelConfig, device: Device, reshard: bool | None
    ) -> None:
        self.module = module
        self.device = device
        room = WHOLE_SHARE * device.capacity / sum(parameter.numel() for parameter in module.parameters())
        self._keeps_weights = room >= device.dtype.itemsize if reshard is None else not reshard
        self._root = load_sharded(module, folder, device.mesh, device.dtype)
        if self._keeps_weights:
            self._root.set_reshard_after_forward(False)
        module.train()
        text = module.network.config.get_text_config()
        self.head_size = getattr(text, "head_dim", None) or text.hidden_size // getattr(text, "num_attention_heads", 1)
        kernel = choose_kernel(device.torch_device, device.dtype, self.head_size)
        self.unpackable_because = enable_packing(module, kernel, device.torch_device)
        if isinstance(module, PolicyModel):
            check_head(module, device.torch_device, device.dtype)
        # FSDP cannot reduce gradients that it has summed in fp32 together with the zeros of an unused parameter.
        has_room = self._keeps_weights and room >= device.dtype.itemsize + torch.float32.itemsize
        self._keeps_gradients = has_room and uses_every_layer(module, device.torch_device)
        self.reshard()
        recompute = config.enable_gradient_checkpointing
        if (device.is_gpu if recompute is None else recompute) and module.network.supports_gradient_checkpointing:
            module.network.gradient_checkpointing_enable({"use_reentrant": False})

    @classmethod
    def policy(
        cls,
        folder: Path,
        config: ModelConfig,
        device: Device,
        temperature: float,
        reshard: bool | None = None,
        frozen: bool = False,
    ) -> "ShardedModel":
        # A frozen model needs no master weights: it computes with the same rounded values either way.
        dtype = device.dtype if frozen else torch.float32
        network = build_skeleton(read_architecture(folder, config), dtype, config.trust_remote_code)
        return cls(PolicyModel(network, temperature), folder, config, device, reshard)

    @classmethod
    def critic(cls, folder: Path, config: ModelConfig, device: Device, reshard: bool | None) -> "ShardedModel":
        network = build_skeleton(read_architecture(folder, config), torch.float32, config.trust_remote_code, AutoModel)
        add_value_head(network)
        return cls(ValueModel(network), folder, config, device, reshard)

    def forward(self, micro_batch: Batch) -> tuple[Tensor, ...]:
        """For an empty micro-batch, filler runs, so that this rank takes part in every collective."""
        columns = self.module(pack(micro_batch if len(micro_batch) else FILLER, self.device.torch_device))
        return tuple(column[: len(micro_batch.token_ids)] for column in columns)

    def accumulating(self, micro_batches: list[Batch]) -> Iterator[Batch]:
        """A mini-batch's parts. Where there is room, weights are gathered once and gradients are reduced once."""
        for left, micro_batch in zip(reversed(range(len(micro_batches))), micro_batches, strict=True):
            self._root.set_reshard_after_backward(not (left and self._keeps_weights))
            self._root.set_requires_gradient_sync(not (left and self._keeps_gradients))
            yield micro_batch

    @torch.no_grad()
    def infer(self, micro_batches: list[Batch], names: tuple[str, ...]) -> list[Batch]:
        """Each micro-batch with the model's first outputs as the columns `names`."""
        outputs = [self.forward(micro_batch) for micro_batch in micro_batches]
        self.reshard()
        return [with_outputs(*pair, names) for pair in zip(micro_batches, outputs, strict=True)]

    def reshard(self) -> None:
        """After a pass without gradients, FSDP leaves the root's parameters whole, and all that are kept."""
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def whole_weights(self, checkpoint_names: bool) -> Iterator[tuple[str, Tensor]]:
        """Every stored tensor in compute precision, gathered a block at a time. The shards may be offloaded."""
        network = self.module.network
        for block in stored_blocks(network):
            tensors = {name: self._gather(tensor) for name, tensor in block.items()}
            yield from (revert_weight_conversion(network, tensors) if checkpoint_names else tensors).items()

    def move_to(self, device: torch.device) -> None:
        self.module.to(device)

    def _gather(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, DTensor):
            return tensor.detach().to(self.device.torch_device, self.device.dtype).full_tensor()  # type: ignore[attr-defined]
        return tensor.to(self.device.torch_device)


def with_outputs(batch: Batch, outputs: tuple[Tensor, ...], names: tuple[str, ...]) -> Batch:
    columns: dict[str, np.ndarray] = {name: outputs[index].detach().cpu().numpy() for index, name in enumerate(names)}
    return batch.with_columns(**columns)
