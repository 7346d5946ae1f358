"""One of a rank's models under FSDP2: actor, reference, teacher, critic or reward model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.core_model_loading import revert_weight_conversion

from config.errors import UserError
from config.schema import ULYSSES, FrozenFsdpConfig, FsdpConfig, ModelConfig
from rollout.batch import Batch
from rollout.models.meta_model import build_meta_model, head_size, read_architecture, stored_tensors
from workers.attention.kernels import choose_kernel
from workers.attention.ulysses import own_slice
from workers.batching.packing import Packed, pack
from workers.models.adapter import Adapter
from workers.models.loading import add_value_head, load_sharded, stored_blocks
from workers.models.probe import check_head, enable_packing, uses_every_layer
from workers.models.token_model import PolicyModel, RewardModel, TokenModel, ValueModel
from workers.runtime.device import Device
from workers.runtime.pinned_memory import HostBuffers

FILLER = Batch.of_rows([([0], [0, 0])])
# The share of a device's memory that a whole copy of the weights, or of weights and gradients, may take.
UNSHARDED_SHARE = 0.1


def keeps_weights(room: float, fsdp: FrozenFsdpConfig) -> bool:
    """Whether a model stays gathered through a mini-batch. `room` is what that leaves of its share."""
    if fsdp.reshard_after_forward is None:
        return room >= 0 and not fsdp.offload_policy
    return not fsdp.reshard_after_forward


class ShardedModel:
    """Every method is a collective: all ranks call it, with equally many micro-batches."""

    def __init__(
        self,
        module: TokenModel,
        folder: Path,
        config: ModelConfig,
        device: Device,
        fsdp: FrozenFsdpConfig,
        adapter: Adapter | None = None,
        frozen: bool = False,
    ) -> None:
        self.module = module
        self._host = HostBuffers()
        self.device = device
        self.adapter = adapter
        weights = sum(parameter.numel() for parameter in module.parameters())
        room = UNSHARDED_SHARE * device.capacity - weights * device.dtype.itemsize
        self._keeps_weights = keeps_weights(room, fsdp)
        self._stays_in_host_memory = fsdp.offload_policy
        self.sequence_ranks = fsdp.ulysses_sequence_parallel_size
        self._root = load_sharded(module, folder, device, fsdp, adapter, config.freeze_vision_tower)
        self._unchanging = {id(one) for one in module.parameters() if frozen or (adapter and not one.requires_grad)}
        if self._keeps_weights:
            self._root.set_reshard_after_forward(False)
        module.train()
        kernel = choose_kernel(device.torch_device, device.dtype, head_size(module.network.config))
        self.unpackable_because = enable_packing(module, kernel, device.torch_device)
        if isinstance(module, PolicyModel):
            check_head(module, device.torch_device, device.dtype)
        gradient_bytes = torch.float32.itemsize * (adapter.parameter_count if adapter else weights)
        # FSDP cannot reduce gradients that it has summed in fp32 together with the zeros of an unused parameter.
        has_room = self._keeps_weights and room >= gradient_bytes
        self._keeps_gradients = has_room and uses_every_layer(module, device.torch_device)
        self.reshard()
        if self.sequence_ranks > 1 and self.unpackable_because:
            raise UserError(f"{config.path} cannot be packed, since {self.unpackable_because}. Set {ULYSSES}=1.")
        self._sharers = device.subgroup(self.sequence_ranks)
        recompute = config.enable_gradient_checkpointing
        recompute = recompute or (recompute is None and device.is_gpu)
        if recompute and module.network.supports_gradient_checkpointing:
            module.network.gradient_checkpointing_enable({"use_reentrant": False})
            module.network.disable_input_require_grads()  # Only the reentrant kind needs that of frozen embeddings.
        if fsdp.use_torch_compile or (fsdp.use_torch_compile is None and device.is_gpu):
            module.use_compiler(device.compiler)

    @classmethod
    def policy(
        cls,
        folder: Path,
        config: ModelConfig,
        device: Device,
        temperature: float,
        fsdp: FrozenFsdpConfig,
        frozen: bool = False,
        seed: int = 0,
    ) -> "ShardedModel":
        network, adapter = _meta_model(folder, config, device, fsdp, AutoModelForCausalLM, frozen, seed)
        return cls(PolicyModel(network, temperature), folder, config, device, fsdp, adapter, frozen)

    @classmethod
    def critic(
        cls, folder: Path, config: ModelConfig, device: Device, fsdp: FrozenFsdpConfig, seed: int
    ) -> "ShardedModel":
        network, adapter = _meta_model(folder, config, device, fsdp, AutoModel, False, seed)
        add_value_head(network)
        return cls(ValueModel(network), folder, config, device, fsdp, adapter)

    @classmethod
    def classifier(cls, folder: Path, config: ModelConfig, device: Device, fsdp: FrozenFsdpConfig) -> "ShardedModel":
        network, _ = _meta_model(folder, config, device, fsdp, AutoModelForSequenceClassification, True, 0)
        return cls(RewardModel(network), folder, config, device, fsdp, frozen=True)

    def forward(self, micro_batch: Batch, **options: Any) -> tuple[Tensor, ...]:
        columns = self.module(self.pack(micro_batch), **options)
        return tuple(column[: len(micro_batch.token_ids)] for column in columns)

    def pack(self, micro_batch: Batch) -> Packed:
        """For an empty micro-batch, filler runs, so that this rank takes part in every collective."""
        if not self.module.kernel and micro_batch.restarts is not None and micro_batch.restarts.any():
            raise UserError(
                f"An agent restarted its context. That needs packing, which is off since {self.unpackable_because}. "
                "Only add to the context, or choose another model."
            )
        packed = pack(micro_batch if len(micro_batch) else FILLER, self.device.torch_device)
        return packed if self._sharers is None else own_slice(packed, self._sharers)

    def changing_tensors(self) -> dict[str, Tensor]:
        """All that training can change: under an adapter, the base weights are not among it."""
        tensors = stored_tensors(self.module.network)
        return {name: tensor for name, tensor in tensors.items() if tensor.requires_grad or not self.adapter}

    def accumulating(self, micro_batches: list[Batch]) -> Iterator[Batch]:
        """A mini-batch's parts. Where there is room, weights are gathered once and gradients are reduced once."""
        for left, micro_batch in zip(reversed(range(len(micro_batches))), micro_batches, strict=True):
            self._root.set_reshard_after_backward(not (left and self._keeps_weights))
            self._root.set_requires_gradient_sync(not (left and self._keeps_gradients))
            # Under hybrid sharding, the replicas exchange their sums once. That traffic crosses the nodes.
            self._root.set_requires_all_reduce(not left)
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

    def full_weights(self, checkpoint_names: bool) -> Iterator[tuple[str, Tensor]]:
        """Every stored tensor in compute precision, gathered a block at a time. The shards may be offloaded."""
        network = self.module.network
        for block in stored_blocks(network):
            tensors = {name: self._gather(tensor, self.device.dtype) for name, tensor in block.items()}
            tensors = self.adapter.merge(tensors) if self.adapter else tensors
            yield from (revert_weight_conversion(network, tensors) if checkpoint_names else tensors).items()

    def full_adapter(self) -> dict[str, Tensor]:
        """In fp32 and host memory. Empty if there is no adapter."""
        weights = self.adapter.weights() if self.adapter else {}
        return {name: self._gather(shard, torch.float32).to("cpu", copy=True) for name, shard in weights.items()}

    def move_to(self, device: torch.device) -> None:
        """Buffers are small, and stay on the device."""
        if self._stays_in_host_memory:
            return
        if device.type != "cpu":
            self.module.to(device, non_blocking=True)
            return
        self.reshard()
        shards: dict[Any, Any] = {id(parameter): parameter for parameter in self.module.parameters()}
        stored = self._host.store(shards, self._unchanging)
        # FSDP repairs its views of the shards after `_apply`, which visits a tied parameter twice.
        self.module._apply(lambda tensor: stored[id(tensor)].detach() if id(tensor) in stored else tensor)

    def _gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(tensor, DTensor):
            shard: Any = tensor.detach().to(self.device.torch_device, non_blocking=True)
            return shard.to(dtype).full_tensor()
        return tensor.to(self.device.torch_device)


def _meta_model(
    folder: Path, config: ModelConfig, device: Device, fsdp: FrozenFsdpConfig, kind: Any, frozen: bool, seed: int
) -> tuple[Any, Adapter | None]:
    # Frozen weights need no master copy: they compute with the same rounded values either way.
    in_bf16 = isinstance(fsdp, FsdpConfig) and fsdp.trains_in_bf16
    dtype = torch.bfloat16 if in_bf16 else device.dtype if frozen or config.uses_lora else torch.float32
    network = build_meta_model(read_architecture(folder, config), dtype, config.trust_remote_code, kind)
    return network, Adapter(network, config, seed) if config.uses_lora else None


def with_outputs(batch: Batch, outputs: tuple[Tensor, ...], names: tuple[str, ...]) -> Batch:
    columns: dict[str, np.ndarray] = {name: outputs[index].detach().cpu().numpy() for index, name in enumerate(names)}
    return batch.with_columns(**columns)
