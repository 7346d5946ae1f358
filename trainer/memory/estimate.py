"""Estimate the bytes per device in each phase of a step.

`benchmarks.memory_estimate` compares the estimate of the update with torch's memory tracker.
"""

import math
from dataclasses import dataclass

from config.schema import ACTOR_ROLE, Config, FsdpConfig
from rollout.engines.memory import adapter_bytes
from rollout.engines.settings import AdapterLimits
from trainer.memory.budgets import TOKEN_BUDGET, row_cap, token_budget_key
from trainer.memory.shape import Shape
from workers.device_worker import DeviceSpeed
from workers.models.head import SIZES
from workers.models.nf4 import BYTES_PER_WEIGHT
from workers.models.sharded_model import UNSHARDED_FRACTION, keeps_weights
from workers.roles import Role, Roles, loaded_roles
from workers.runtime.device import GIB

Parts = dict[str, float]
"""Bytes per device, by what they hold."""
# Without a GPU to measure, this stands for the CUDA context, NCCL's buffers and the graphs of a
# sleeping vLLM.
ASSUMED_TAKEN = 1.5 * GIB
# Training leaves this fraction of the GPU free, for fragmentation and for what the estimate misses.
HEADROOM = 0.1
# vLLM takes this out of its allowance before it sizes the KV cache, for its activations and CUDA
# graphs.
ENGINE_WORKSPACE = 3 * GIB
# An update is assumed to compute at this fraction of the speed of a plain matrix product.
UPDATE_EFFICIENCY = 0.5
FP32 = 4
# A gated delta net saves this much for the backward pass, for each token and each number of its
# values.
DELTA_NET_BYTES = 90
ENGINE_PHASES = ("generation", "sync")


@dataclass(frozen=True)
class Hardware:
    """The devices that a launch is planned for. Sizes are in bytes, and per device."""

    devices: int
    memory: float
    itemsize: int = 2
    """The bytes per element in the precision of computation."""
    taken: float = ASSUMED_TAKEN
    """The memory that is in use before any model is loaded."""
    real_memory: float | None = None
    """The GPU's actual memory, which is more than `memory` if `trainer.gpu_memory_gb` plans for a
    smaller GPU."""
    kind: str = "cuda"
    speed: DeviceSpeed | None = None
    """What a launch has measured. Without it, sending weights is taken to cost no time."""

    @property
    def total(self) -> float:
        """The memory that `gpu_memory_utilization` is a fraction of."""
        return self.real_memory or self.memory


def total_bytes(parts: Parts) -> float:
    return sum(parts.values())


def has_awake_engine(config: Config) -> bool:
    """Return whether an engine holds its memory on the models' devices while they train."""
    return config.has_colocated_engines and not config.rollout.free_cache_engine


class ModelMemory:
    """What one model takes on a device: while idle, in a forward pass, and in an update."""

    def __init__(self, role: Role, shape: Shape, config: Config, hardware: Hardware) -> None:
        self.role = role
        self._shape = shape
        self._config = config
        self._itemsize = hardware.itemsize
        self._head = SIZES[hardware.kind]
        self._vocab_size = shape.vocab_size if role.kind == "policy" else 0
        fsdp = role.fsdp
        self._ranks = fsdp.shard_ranks(hardware.devices)
        # A rank never gathers the experts that the other ranks of its group hold.
        elsewhere = shape.expert_parameters - shape.expert_parameters // fsdp.expert_ranks
        self._gathered_block = shape.block_parameters - elsewhere
        self._gathered_model = shape.parameters - shape.expert_layers * elsewhere
        in_bf16 = isinstance(fsdp, FsdpConfig) and fsdp.trains_in_bf16 and not role.model.uses_lora
        trainable = shape.adapter_parameters if role.model.uses_lora else shape.parameters
        self._trained = 0 if role.frozen else trainable
        self._master_itemsize = 2 if in_bf16 else FP32
        frozen = shape.parameters if role.model.uses_lora or role.frozen else 0
        saved_per_weight = hardware.itemsize - BYTES_PER_WEIGHT if role.model.load_in_4bit else 0
        self._saved_by_4bit = saved_per_weight * shape.quantizable_parameters
        saved_in_block = saved_per_weight * shape.block_quantizable
        self._block_bytes = self._gathered_block * hardware.itemsize - saved_in_block
        self._model_bytes = self._gathered_model * hardware.itemsize - self._saved_by_4bit
        frozen_bytes = frozen * hardware.itemsize - self._saved_by_4bit if frozen else 0
        # Every rank holds all of a hosted adapter, and only one is on the device at a time.
        self._own_trained = self._trained / (1 if role.hosts_adapters else self._ranks)
        self.weights = frozen_bytes / self._ranks + self._own_trained * self._master_itemsize
        # Two moments and the Kahan compensation in bf16, or two moments in fp32.
        state_bytes = 6 if in_bf16 else 8
        self.optimizer = self._own_trained * state_bytes if role.training else 0
        spare = UNSHARDED_FRACTION * hardware.total - self._model_bytes
        self._keeps_weights = keeps_weights(spare, fsdp)
        self._unsharded_gradients = FP32 * min(self._trained, self._gathered_model)
        self._keeps_gradients = self._keeps_weights and spare >= self._unsharded_gradients
        weights = 0 if fsdp.param_offload else self.weights
        optimizer = 0 if getattr(fsdp, "optimizer_offload", True) else self.optimizer
        self.resident = self._on_device(weights + optimizer)
        """The bytes of weights and optimizer state that stay on the device while it is idle."""

    def inference(self) -> Parts:
        """Return the peak of a forward pass without gradients."""
        tokens = self._tokens(self.role.keys.forward)
        hidden_states = 3 * tokens * self._shape.hidden_size * self._itemsize
        activations = max(tokens * self._layer_bytes / 2, self._head_work(tokens)) + hidden_states
        return {
            "weights": max(self.resident, self._on_device(self.weights)),
            "gathered weights": self._gathered(blocks=3),
            "activations": activations,
        }

    def update(self) -> Parts:
        """Return the peak of an update: the largest of three moments in the backward pass."""
        shape = self._shape
        itemsize = self._itemsize
        tokens = self._tokens(self.role.keys.update)
        offloads = self.role.model.enable_activation_offload
        checkpoints = offloads or self.role.model.enable_gradient_checkpointing
        layer = tokens * self._layer_bytes
        layer_input = 0 if offloads else tokens * shape.hidden_size * itemsize
        per_layer = layer_input if checkpoints else layer
        saved = shape.layers * per_layer + 8 * tokens * shape.hidden_size
        recomputed = layer if checkpoints else 0
        is_full = self._trained == shape.parameters
        head = self._vocab_size * shape.hidden_size if is_full else 0
        kept_logits = min(tokens * self._vocab_size, self._head.kept) * itemsize
        block, root = (self._gathered_block, shape.root_parameters) if is_full else (0, 0)
        in_head = {
            "gathered weights": self._gathered(blocks=2),
            "activations": saved,
            "head": kept_logits + self._head_work(tokens) + head * (FP32 + itemsize),
        }
        in_last_block = {
            "gathered weights": self._gathered(blocks=3),
            "activations": saved + recomputed + 2 * tokens * shape.mlp_size * itemsize,
            "gradient buffers": head * itemsize + block * (itemsize + FP32),
        }
        reducing_root = {
            "gathered weights": self._gathered(blocks=0),
            "gradient buffers": root * (itemsize + FP32 + FP32 / self._ranks),
        }
        sharded_gradients = self._own_trained * self._on_device(self._master_itemsize)
        state = {
            "weights": self._on_device(self.weights),
            "optimizer": self._on_device(self.optimizer),
            "gradients": self._unsharded_gradients if self._keeps_gradients else sharded_gradients,
        }
        return state | max(in_head, in_last_block, reducing_root, key=total_bytes)

    def sent_bytes(self) -> float:
        """Return the bytes that a rank sends per micro-batch, if tokens are routed evenly."""
        shape = self._shape
        expert_ranks = self.role.fsdp.expert_ranks
        tokens = self._tokens(
            self.role.keys.update if self.role.training else self.role.keys.forward
        )
        experts_elsewhere = shape.experts - shape.experts // expert_ranks
        choices_elsewhere = math.comb(experts_elsewhere, shape.active_experts)
        skips_a_rank = choices_elsewhere / (math.comb(shape.experts, shape.active_experts) or 1)
        # A token goes there and back in each direction. Recomputing a block sends it there once
        # more.
        trips = 4 + bool(self.role.model.enable_gradient_checkpointing) if self.role.training else 2
        rows = trips * shape.expert_layers * tokens * (expert_ranks - 1) * (1 - skips_a_rank)
        return self._sent_for_weights() + rows * shape.hidden_size * self._itemsize

    def traffic_tokens(self, row_tokens: float, speed: DeviceSpeed) -> float:
        """Return the tokens that could be computed while a micro-batch's weights travel."""
        shape = self._shape
        idle_fraction = 1 - shape.active_experts / shape.experts if shape.experts else 0
        active = shape.parameters - idle_fraction * shape.expert_layers * shape.expert_parameters
        # A frozen weight needs no gradient, which saves one of its three matrix products.
        products = 2 + self._trained / shape.parameters
        attention_flops = 6 * shape.cached_layers * shape.query_size * row_tokens
        seconds = self._sent_for_weights() / speed.bandwidth
        return seconds * UPDATE_EFFICIENCY * speed.flops / (2 * products * active + attention_flops)

    def _sent_for_weights(self) -> float:
        """Return the bytes that a rank sends for weights and gradients, at any micro-batch size."""
        gathers = 0 if self._keeps_weights else (2 if self.role.training else 1)
        per_weight: float = gathers * self._itemsize
        if self.role.training and not self._keeps_gradients:
            per_weight += FP32 * self._trained / self._shape.parameters
        in_experts = self._shape.expert_layers * self._shape.expert_parameters
        dense = (self._shape.parameters - in_experts) * (1 - 1 / self._ranks)
        experts = in_experts * (1 / self.role.fsdp.expert_ranks - 1 / self._ranks)
        saved = gathers * self._saved_by_4bit * (1 - 1 / self._ranks)
        return per_weight * (dense + experts) - saved

    def _on_device(self, size: float) -> float:
        """Return the size, or 0 if FSDP's `offload_policy` keeps all shards in host memory."""
        return 0 if self.role.fsdp.offload_policy else size

    @property
    def _layer_bytes(self) -> float:
        """The bytes per token that a block saves for the backward pass.

        A norm saves an fp32 input and two results.
        """
        shape, itemsize = self._shape, self._itemsize
        norms = (FP32 + 2 * itemsize) * 2 * shape.hidden_size
        qk_norms = (
            (FP32 + itemsize) * (shape.query_size + shape.key_size) if shape.has_qk_norm else 0
        )
        mlp = 4 * shape.mlp_size + 2 * shape.active_experts * shape.hidden_size
        attention = qk_norms + itemsize * (2 * shape.query_size + 3 * shape.key_size)
        # The plan may be made where the workers' kernel is not known, so it counts with the one in
        # plain torch.
        delta_net = DELTA_NET_BYTES * shape.delta_size
        cached = shape.cached_layers / shape.layers
        return norms + cached * attention + (1 - cached) * (delta_net or attention) + itemsize * mlp

    def _tokens(self, prefix: str) -> int:
        """Return the tokens of the largest micro-batch.

        A sequence that exceeds the budget runs alone.
        """
        budget = self._config.value(token_budget_key(prefix)) or TOKEN_BUDGET["cuda"]
        longest = math.ceil(
            self._config.context_length / self.role.fsdp.ulysses_sequence_parallel_size
        )
        rows = row_cap(self._config, prefix) if self._shape.is_packable else 1
        return max(min(budget, rows * longest) if rows else budget, longest)

    def _gathered(self, blocks: int) -> float:
        """Return the bytes of unsharded weights while FSDP holds the root and this many blocks."""
        shape = self._shape
        in_turn = self._itemsize * shape.root_parameters + blocks * self._block_bytes
        # A 4-bit layer dequantizes its matrix for the time of one product.
        dequantized = self._itemsize * shape.largest_quantizable if self._saved_by_4bit else 0
        return (self._model_bytes if self._keeps_weights else in_turn) + dequantized

    def _head_work(self, tokens: int) -> float:
        """Return the bytes of the chunked LM head's temporary logits."""
        logits = tokens * self._vocab_size
        # Kept sets take a bit for each logit.
        bitmap = 1 / 8 if self._config.widest.rollout.is_truncated else 0
        chunk = min(logits, self._head.chunk) * (self._itemsize + bitmap)
        return chunk + 3 * min(logits, self._head.piece) * FP32


class Estimate:
    """What a launch's models and its engine take together on a device, in each phase of a step."""

    def __init__(
        self, config: Config, roles: Roles, shapes: dict[str, Shape], hardware: Hardware
    ) -> None:
        self._config = config
        self._hardware = hardware
        actor = shapes[ACTOR_ROLE]
        self.models = {
            name: ModelMemory(role, shapes[name], config, hardware)
            for name, role in loaded_roles(roles).items()
        }
        self.resident = sum(model.resident for model in self.models.values())
        """The bytes that the models keep on the device while all of them are idle."""
        in_fp8 = actor.parameters - actor.root_parameters if config.rollout.quantization else 0
        ranks = config.rollout.tensor_model_parallel_size
        self.engine_weights = (in_fp8 + (actor.parameters - in_fp8) * hardware.itemsize) / ranks
        if limits := AdapterLimits.of(config.session):
            self.engine_weights += adapter_bytes(actor.numbers_per_rank, limits, hardware.itemsize)
        self._engine_allowance = (config.rollout.gpu_memory_utilization or 0) * hardware.total
        self._largest_fsdp_unit = max(actor.root_parameters, actor.block_parameters)
        bucket = 2**20 * config.rollout.checkpoint_engine.update_weights_bucket_megabytes
        self.bucket_bytes = 2 * max(bucket, hardware.itemsize * self._largest_fsdp_unit)
        """What a transfer to separate engines takes on each side: a bucket in use, one in
        flight."""
        linear_layers = actor.layers - actor.cached_layers
        self.state_bytes = FP32 * linear_layers * actor.state_size / ranks
        """The bytes of a sequence's recurrent state on one rank, whatever its length."""
        per_token = 2 * max(actor.cached_layers, 1) * actor.key_size * hardware.itemsize
        # Ranks beyond the number of KV heads hold copies.
        cache = per_token * config.context_length / min(ranks, actor.kv_heads)
        self.sequence_bytes = cache + self.state_bytes
        """The bytes of a full-length sequence in the KV cache."""
        spare = max(0, self._engine_allowance - self.engine_bytes(0))
        self.cached_sequences = spare / self.sequence_bytes
        """The number of full-length sequences that the KV cache of one replica holds."""

    def engine_bytes(self, sequences: float) -> float:
        """Return the memory of an engine whose KV cache holds this many full-length sequences."""
        workspace = min(ENGINE_WORKSPACE, HEADROOM * self._hardware.memory)
        return self.engine_weights + workspace + sequences * self.sequence_bytes

    def phases(self) -> dict[str, Parts]:
        """Return the peak of each phase.

        Where several models have a phase, it is that of the largest.
        """
        engine = max(self._engine_allowance, self.engine_bytes(1))
        weights = {"engine weights": self.engine_weights}
        generating = weights | {"cache and workspace": engine - self.engine_weights}
        idle = {"idle models": self.resident}
        gathered = {"gathered weights": 2 * self._hardware.itemsize * self._largest_fsdp_unit}
        phases: dict[str, Parts] = {}
        if self._config.has_separate_engines:
            buckets = {"buckets": self.bucket_bytes}
            phases = {"generation": generating | buckets, "sync": idle | gathered | buckets}
        elif self._config.needs_engine:
            phases = {"generation": idle | generating, "sync": idle | weights | gathered}
        awake = {"engine": engine} if has_awake_engine(self._config) else {}
        forward_passes, updates = [], []
        for name, model in self.models.items():
            others = {"other models": self.resident - model.resident} | awake
            forward_passes.append(others | model.inference())
            if model.role.training:
                within = {
                    other: total_bytes(guest.inference()) - guest.resident
                    for other, guest in self.models.items()
                    if guest.role.runs_within == name
                }
                updates.append(others | model.update() | within)
        phases["log-prob passes"] = max(forward_passes, key=total_bytes)
        phases["update"] = max(updates, key=total_bytes)
        return {
            name: parts | {"CUDA and NCCL": self._hardware.taken} for name, parts in phases.items()
        }

    def fits(self, headroom: float = HEADROOM) -> bool:
        """Return whether every phase fits.

        The engine's memory is fixed, so only training needs the headroom.
        """
        memory = self._hardware.memory
        return all(
            total_bytes(parts) <= (memory if phase in ENGINE_PHASES else memory * (1 - headroom))
            for phase, parts in self.phases().items()
        )

    def host_bytes(self) -> Parts:
        """Return the host memory per device.

        Whatever is offloaded keeps its pinned buffers for the entire run.
        """
        models = self.models.values()
        checkpoint = sum(model.optimizer * 1.5 for model in models)
        return {
            "offloaded": sum(model.weights + model.optimizer for model in models) - self.resident,
            "a checkpoint's copy": checkpoint if self._config.trainer.keeps_checkpoints else 0,
            "loading a block": FP32 * self._largest_fsdp_unit,
            "libraries": 4 * GIB,
        }
