"""One of a rank's models under FSDP2."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from config.errors import UserError
from config.schema import ROLLOUT, ULYSSES, FrozenFsdpConfig, FsdpConfig
from rollout.batch import Batch
from rollout.models.experts import fused_experts
from rollout.models.meta_model import head_size, stored_tensors
from workers.attention.choice import choose_delta_kernel, choose_kernel
from workers.attention.delta_net import accept_packed_sequences, delta_nets
from workers.attention.ulysses import gather_positions, local_slice
from workers.batching.packing import PackedSequence, pack
from workers.batching.routed_experts import with_choices
from workers.experts.routing import Routing
from workers.models.adapter import Adapter
from workers.models.distillation_head import TeacherOutputs
from workers.models.eager_layers import use_eager_layers
from workers.models.hosted_adapter import accept_adapters
from workers.models.loading import (
    add_value_head,
    load_sharded,
    plain_tensors,
    stored_blocks,
    zero_score_head,
)
from workers.models.nf4 import nf4_layers
from workers.models.probe import (
    check_head,
    check_replay,
    enable_packing,
    overflows,
    uses_every_layer,
)
from workers.models.token_model import Outputs, PolicyModel, RewardModel, TokenModel, ValueModel
from workers.roles import Role
from workers.runtime.device import FP16_CURE, Device
from workers.runtime.pinned_memory import HostBuffers
from workers.runtime.rounding import dither, local_part

CHOICES = "routed_experts"
FILLER = Batch.of_rows([([0], [0, 0])])
# An unsharded copy of the weights, or of weights and gradients, may take this fraction of a
# device's memory.
UNSHARDED_FRACTION = 0.1


def keeps_weights(spare_bytes: float, fsdp: FrozenFsdpConfig) -> bool:
    """Return whether a model stays gathered, given what that leaves of `UNSHARDED_FRACTION`."""
    if fsdp.reshard_after_forward is None:
        return spare_bytes >= 0 and not fsdp.offload_policy
    return not fsdp.reshard_after_forward


class ShardedModel:
    """One rank's shard of a role's model.

    Every method is a collective, with as many micro-batches on each rank.
    """

    def __init__(self, role: Role, device: Device) -> None:
        self.device = device
        self.sequence_ranks = role.fsdp.ulysses_sequence_parallel_size
        self._host = HostBuffers()
        self._stays_in_host_memory = role.fsdp.offload_policy
        self.module, self.adapter = module, adapter = self._build_on_meta(role)
        self._root = load_sharded(module, role, device, adapter)
        if role.hosts_adapters:
            accept_adapters(module.network)
        for method in module.FORWARD_METHODS:
            register_fsdp_forward_method(module, method)
        self._unchanging = {
            id(weight)
            for weight in module.parameters()
            if role.frozen or role.hosts_adapters or (adapter and not weight.requires_grad)
        }
        if name := self.non_finite_weight():
            raise UserError(
                f"{role.keys.path}: {name} of "
                f"{role.model.lora_adapter_path if '.lora_' in name else role.model.path} holds "
                "NaN, infinity or a huge value. The file is damaged, or its run diverged. Use "
                "another copy or an earlier checkpoint."
            )
        self.dither_starting_weights()
        self._starting_adapter = (
            [shard.to("cpu", copy=True) for shard in self._adapter_shards()]
            if role.keeps_starting_adapter
            else []
        )
        self._experts = fused_experts(module)
        self._expert_ranks = role.fsdp.expert_ranks if self._experts else 1
        if self._experts and role.training:
            module.routing = Routing(module.network, replays=role.router_replay != "disabled")
        module.train()
        if device.dtype == torch.float16 and overflows(module, device.torch_device):
            raise UserError(
                f"{role.keys.path}: The forward pass of {role.model.path} overflows in fp16, whose "
                f"largest number is 65,504. {FP16_CURE}"
            )
        self._probe(role.fsdp)
        if role.router_replay != "disabled":
            check_replay(module, device.torch_device)
            self.reshard()
        if self.sequence_ranks > 1 and self.unpackable_because:
            raise UserError(
                f"{role.model.path} cannot be packed, since {self.unpackable_because}. Set "
                f"{ULYSSES}=1."
            )
        self._sequence_group = device.subgroup(self.sequence_ranks)
        offloads = role.model.enable_activation_offload
        checkpoints = offloads or self._is_on(role.model.enable_gradient_checkpointing)
        if checkpoints and module.network.supports_gradient_checkpointing:
            options = {"offload": True} if offloads and device.is_gpu else {}
            module.network.gradient_checkpointing_enable({"use_reentrant": False}, **options)
            # Only the reentrant kind needs that of frozen embeddings.
            module.network.disable_input_require_grads()
        if self._is_on(role.fsdp.use_torch_compile):
            module.compiler = device.compiler
            device.compiler.attach(module.network)
        elif not device.is_gpu:
            use_eager_layers(module.network)

    def forward(
        self, micro_batch: Batch, teacher: TeacherOutputs | None = None, records: bool = False
    ) -> Outputs:
        """Run the model.

        With `records`, the outputs also hold the experts that were chosen at each position.
        """
        packed = self.pack(micro_batch)
        outputs = self.module(packed, teacher) if teacher else self.module(packed)
        outputs = {name: output[: len(micro_batch.token_ids)] for name, output in outputs.items()}
        if records and self.module.routing:
            outputs[CHOICES] = gather_positions(self.module.routing.stacked(), packed)
        return outputs

    def pack(self, micro_batch: Batch) -> PackedSequence:
        """Pack a micro-batch.

        An empty one is replaced by filler, so that this rank takes part in every collective.
        """
        if not self.module.kernel and any(len(branches) > 1 for branches in micro_batch.branches()):
            raise UserError(
                "An agent or the chat template rewrote the history. That needs packing, which is "
                f"off since {self.unpackable_because}. Set {ROLLOUT}.agent.keep_thinking=true and "
                "only add to the context, or choose another model."
            )
        packed = pack(micro_batch if len(micro_batch) else FILLER, self.device.torch_device)
        return packed if self._sequence_group is None else local_slice(packed, self._sequence_group)

    @torch.no_grad()
    def non_finite_weight(self, trainable_only: bool = False) -> str | None:
        """Return the name of the first weight whose norm is not finite on some rank, if any."""
        weights = {
            name: weight
            for name, weight in self.module.network.named_parameters()
            if weight.requires_grad or (weight.is_floating_point() and not trainable_only)
        }
        shards = list(map(local_part, weights.values()))
        is_bad = torch.stack(torch._foreach_norm(shards, 2, torch.float32)).isfinite().logical_not()
        counts = is_bad.to(self.device.torch_device, torch.int32)
        dist.all_reduce(counts)
        return next(
            (name for name, count in zip(weights, counts.tolist(), strict=True) if count), None
        )

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Make an adapted model compute as the reference: with its starting adapter, or none."""
        assert self.adapter
        if not self._starting_adapter:
            with self.adapter.disabled():
                yield
            return
        trained = [shard.clone() for shard in self._adapter_shards()]
        self._set_adapter(self._starting_adapter)
        try:
            yield
        finally:
            self._set_adapter(trained)

    def _adapter_shards(self) -> list[Tensor]:
        self.reshard()
        weights = self.adapter.weights().values() if self.adapter else ()
        return list(map(local_part, weights))

    def _set_adapter(self, values: list[Tensor]) -> None:
        for shard, value in zip(self._adapter_shards(), values, strict=True):
            shard.copy_(value)

    def changing_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that training can change.

        Under LoRA, the base weights are not among them.
        """
        # An adapter's part in a tower is frozen in a run on text, but an earlier run may have
        # trained it.
        return {
            name: tensor
            for name, tensor in stored_tensors(self.module.network).items()
            if tensor.requires_grad or ".lora_" in name or not self.adapter
        }

    def rounded_masters(self) -> dict[str, Tensor]:
        """Return the fp32 weights that change, if computation sees them rounded to 16 bits."""
        if self.device.dtype == torch.float32:
            return {}
        self.reshard()
        return {
            name: weight
            for name, weight in self.module.network.named_parameters()
            if weight.requires_grad and weight.dtype == torch.float32
        }

    @torch.no_grad()
    def dither_starting_weights(self) -> None:
        """Let the smallest update show in the precision of computation.

        Until the first one, the model computes as before.
        """
        for name, weight in self.rounded_masters().items():
            dither(weight.copy_(weight.to(self.device.dtype)), name, self.device.dtype)

    def accumulating(self, micro_batches: list[Batch]) -> Iterator[Batch]:
        """Yield a mini-batch's micro-batches.

        If memory allows, FSDP gathers and reduces only once for them all.
        """
        for number, micro_batch in enumerate(micro_batches, 1):
            is_last = number == len(micro_batches)
            self._root.set_reshard_after_backward(is_last or not self._keeps_weights)
            self._root.set_requires_gradient_sync(is_last or not self._keeps_gradients)
            # Under hybrid sharding, the replicas exchange their sums once. That traffic crosses the
            # nodes.
            self._root.set_requires_all_reduce(is_last)
            yield micro_batch

    def finish_gradients(self) -> None:
        """Make the gradient ready for the optimizer. It must be called once for each step."""
        if self._expert_ranks == 1:
            return
        # FSDP has averaged over the ranks that hold the same experts, but the tokens of all ranks
        # have come to them.
        for experts in self._experts:
            for parameter in experts.parameters():
                if parameter.grad is not None:
                    parameter.grad /= self._expert_ranks

    @torch.no_grad()
    def infer(self, micro_batches: list[Batch], columns: dict[str, str]) -> list[Batch]:
        """Return the micro-batches with new columns.

        `columns` maps each to the name of the output that it holds.
        """
        outputs = [self.forward(rows, records=CHOICES in columns) for rows in micro_batches]
        self.reshard()
        return with_outputs(micro_batches, outputs, columns)

    def reshard(self) -> None:
        """Free the gathered weights, which FSDP keeps after a forward pass with no backward."""
        for module in self.module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def full_weights(self, checkpoint_names: bool) -> Iterator[tuple[str, Tensor]]:
        """Yield every stored tensor in compute precision, gathered a block at a time.

        The shards may be offloaded.
        """
        for block in stored_blocks(self.module.network):
            tensors = {name: self._gather(part, self.device.dtype) for name, part in block.items()}
            yield from plain_tensors(self.module.network, tensors, self.adapter, checkpoint_names)

    def full_adapter(self) -> dict[str, Tensor]:
        """Return the adapter's weights, if there are any, in fp32 and in host memory."""
        return {
            name: self._gather(shard, torch.float32).to("cpu", copy=True)
            for name, shard in (self.adapter.weights() if self.adapter else {}).items()
        }

    def move_to(self, device: torch.device) -> None:
        """Move the parameters. Buffers are small, and stay on the device."""
        if self._stays_in_host_memory:
            return
        if device.type != "cpu":
            self.module.to(device, non_blocking=True)
            return
        self.reshard()
        shards: dict[Any, Any] = {
            id(parameter): parameter for parameter in self.module.parameters()
        }
        stored = self._host.store(shards, self._unchanging)
        # FSDP repairs its views of the shards after `_apply`, which visits a tied parameter twice.
        self.module._apply(
            lambda tensor: stored[id(tensor)].detach() if id(tensor) in stored else tensor
        )

    def _gather(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if isinstance(tensor, DTensor):
            shard: Any = tensor.detach().to(self.device.torch_device, non_blocking=True)
            return (shard.to(dtype) if shard.is_floating_point() else shard).full_tensor()
        return tensor.to(self.device.torch_device)

    def _build_on_meta(self, role: Role) -> tuple[TokenModel, Adapter | None]:
        dtype = torch.float32
        if role.model.load_in_4bit or role.hosts_adapters:
            dtype = self.device.dtype
        elif isinstance(role.fsdp, FsdpConfig) and role.fsdp.trains_in_bf16:
            dtype = torch.bfloat16
        elif role.frozen or role.model.uses_lora:  # Frozen weights need no master copy.
            dtype = self.device.dtype
        network = role.meta_model(dtype)
        has_adapter = role.model.uses_lora and not role.hosts_adapters
        adapter = Adapter(network, role.model, role.seed) if has_adapter else None
        if role.kind == "policy":
            return PolicyModel(network, role.temperature, role.top_k), adapter
        if role.kind == "reward":
            if role.learns_to_score:
                zero_score_head(network)
            return RewardModel(network), adapter
        add_value_head(network)
        return ValueModel(network), adapter

    def _probe(self, fsdp: FrozenFsdpConfig) -> None:
        """Find out whether the model can be packed, and keep weights and gradients gathered."""
        module, device = self.module, self.device
        weights = sum(parameter.numel() for parameter in module.parameters())
        in_experts = sum(
            parameter.numel() for experts in self._experts for parameter in experts.parameters()
        )
        weights -= in_experts - in_experts // self._expert_ranks
        packed = sum(layer.packed.numel() for layer in nf4_layers(module))
        gathered_bytes = (weights - packed) * device.dtype.itemsize + packed
        spare_bytes = UNSHARDED_FRACTION * device.capacity - gathered_bytes
        self._keeps_weights = keeps_weights(spare_bytes, fsdp)
        if self._keeps_weights:
            self._root.set_reshard_after_forward(False)
        has_sinks = any(name.endswith(".sinks") for name, _ in module.named_parameters())
        kernel = choose_kernel(
            device.torch_device, device.dtype, head_size(module.network.config), has_sinks
        )
        if layers := delta_nets(module.network):
            accept_packed_sequences(module.network)
            sizes = layers[0].head_k_dim, layers[0].head_v_dim
            module.delta_kernel = choose_delta_kernel(device.torch_device, device.dtype, *sizes)
        self.unpackable_because = enable_packing(module, kernel, device.torch_device)
        if isinstance(module, PolicyModel):
            check_head(module, device.torch_device, device.dtype)
        gradient_bytes = torch.float32.itemsize * (
            self.adapter.parameter_count if self.adapter else weights
        )
        gradients_fit = self._keeps_weights and spare_bytes >= gradient_bytes
        # FSDP cannot reduce gradients that it has summed in fp32 together with the zeros of an
        # unused parameter.
        self._keeps_gradients = gradients_fit and uses_every_layer(module, device.torch_device)
        self.reshard()

    def _is_on(self, switch: bool | None) -> bool:
        """Return the value of a switch. One that is not set is on for a GPU, and off for a CPU."""
        return self.device.is_gpu if switch is None else switch


def with_outputs(
    micro_batches: list[Batch], outputs: list[Outputs], columns: dict[str, str]
) -> list[Batch]:
    """Return the rows with the new columns alone. The driver still has their other ones."""
    answers = []
    for rows, own in zip(micro_batches, outputs, strict=True):
        found = {column: own[name].cpu().numpy() for column, name in columns.items()}
        if CHOICES in found:
            found[CHOICES] = with_choices(rows, found[CHOICES]).routed_experts
        answers.append(rows.only().without_images().with_columns(kept_sets=None, **found))
    return answers
