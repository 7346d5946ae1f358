"""Bytes per device in each phase of a step. `benchmarks.memory_estimate` holds the update's against torch's tracker."""

import math
from dataclasses import dataclass

from config.schema import FSDP_SECTIONS, Config, FsdpConfig, ModelConfig
from trainer.cluster.dispatch import PASS_KEYS, TOKEN_BUDGET, UPDATE_KEYS, row_cap
from trainer.memory.shape import Shape
from workers.models.head import SIZES
from workers.models.sharded_model import UNSHARDED_SHARE, keeps_weights
from workers.runtime.device import GIB

Parts = dict[str, float]
# Where there is no GPU to measure: the CUDA context, NCCL's buffers and the graphs that vLLM keeps in its sleep.
ASSUMED_TAKEN = 1.5 * GIB
# Of the card, what the training phases leave free for fragmentation and for what the estimate misses.
SPARE_SHARE = 0.1
# What vLLM takes out of its share before the cache: the activations that it profiles, and its graphs.
ENGINE_WORKSPACE = 3 * GIB
FP32 = 4
ENGINE_PHASES = ("generation", "sync")


@dataclass(frozen=True)
class Hardware:
    """The devices that a launch is planned for. Sizes are in bytes, and per device."""

    devices: int
    memory: float
    number: int = 2
    """The size of a number in computation."""
    taken: float = ASSUMED_TAKEN
    """What is in use before any model is loaded."""
    real_memory: float | None = None
    """Of the card, where `trainer.gpu_memory_gb` plans for a smaller one."""
    kind: str = "cuda"

    @property
    def total(self) -> float:
        """What the engine's share is a share of."""
        return self.real_memory or self.memory


class ModelMemory:
    def __init__(self, role: str, shape: Shape, config: Config, hardware: Hardware) -> None:
        self.role, self._shape, self._config, self._number = role, shape, config, hardware.number
        self._head = SIZES[hardware.kind]
        self._fsdp = fsdp = config.fsdp_of(role)
        self._settings: ModelConfig = config.critic.model if role == "critic" else config.model
        self._ranks = fsdp.fsdp_size if 0 < fsdp.fsdp_size < hardware.devices else hardware.devices
        is_ema = role == "teacher" and config.actor.self_distillation.teacher_follows
        is_lora, changes = self._settings.uses_lora, role in UPDATE_KEYS or is_ema
        in_bf16 = isinstance(fsdp, FsdpConfig) and fsdp.trains_in_bf16 and not is_lora
        self._trained = (shape.adapter if is_lora else shape.parameters) * changes
        self._master = 2 if in_bf16 else FP32
        frozen = shape.parameters if is_lora or not changes else 0
        self.weights = (frozen * hardware.number + self._trained * self._master) / self._ranks
        self.optimizer = self._trained * (6 if in_bf16 else 8) * (role in UPDATE_KEYS) / self._ranks
        room = UNSHARDED_SHARE * hardware.total - shape.parameters * hardware.number
        self._keeps_weights = keeps_weights(room, fsdp)
        self._keeps_gradients = self._keeps_weights and room >= FP32 * self._trained

    @property
    def resident(self) -> float:
        """Of weights and optimizer, what stays on the device while the model rests."""
        if self._fsdp.offload_policy:
            return 0
        keeps_optimizer = not getattr(self._fsdp, "optimizer_offload", True)
        return self.weights * (not self._fsdp.param_offload) + self.optimizer * keeps_optimizer

    def inference(self) -> Parts:
        tokens, shape = self._tokens(PASS_KEYS.get(self.role) or UPDATE_KEYS["actor"]), self._shape
        own = max(self.resident, self.weights * (not self._fsdp.offload_policy))
        passing = (
            max(tokens * self._layer_bytes / 2, self._head_work(tokens)) + 3 * tokens * shape.hidden * self._number
        )
        return {"weights": own, "gathered weights": self._gathered(blocks=3), "activations": passing}

    def update(self) -> Parts:
        shape, number, tokens = self._shape, self._number, self._tokens(UPDATE_KEYS[self.role])
        on_device, is_full = not self._fsdp.offload_policy, self._trained == shape.parameters
        layer, recomputes = tokens * self._layer_bytes, self._settings.enable_gradient_checkpointing
        saved = shape.layers * (tokens * shape.hidden * number if recomputes else layer) + 8 * tokens * shape.hidden
        gradients = self._trained * (FP32 if self._keeps_gradients else self._master * on_device / self._ranks)
        head = shape.vocabulary * shape.hidden * is_full * (self.role == "actor")
        kept = min(tokens * shape.vocabulary, self._head.kept) * number * (self.role == "actor")
        block, root = shape.block * is_full, shape.root * is_full
        moments: list[Parts] = [
            # The head goes backward; then the last block does; then the gradients outside the blocks are reduced.
            {
                "gathered weights": self._gathered(2),
                "activations": saved,
                "head": kept + self._head_work(tokens) + head * (FP32 + number),
            },
            {
                "gathered weights": self._gathered(3),
                "activations": saved + layer * (recomputes or 0) + 2 * tokens * shape.inner * number,
                "gradient buffers": head * number + block * (number + FP32),
            },
            {"gathered weights": self._gathered(0), "gradient buffers": root * (number + FP32 + FP32 / self._ranks)},
        ]
        held = {"weights": self.weights * on_device, "optimizer": self.optimizer * on_device, "gradients": gradients}
        return held | max(moments, key=lambda parts: sum(parts.values()))

    @property
    def _layer_bytes(self) -> float:
        """What a block keeps of one token for the backward pass. A norm keeps its input in fp32, and two results."""
        shape, number = self._shape, self._number
        norms = (FP32 + 2 * number) * 2 * shape.hidden + (FP32 + number) * (
            shape.queries + shape.keys
        ) * shape.norms_heads
        return norms + number * (
            2 * shape.queries + 3 * shape.keys + 4 * shape.inner + 2 * shape.experts * shape.hidden
        )

    def _tokens(self, keys: str) -> int:
        """Of the largest micro-batch. A sequence over the budget goes alone."""
        budget = self._config.value(f"{keys}_max_token_len_per_gpu") or TOKEN_BUDGET["cuda"]
        longest = math.ceil(self._config.context_length / self._fsdp.ulysses_sequence_parallel_size)
        rows = row_cap(self._config, keys) if self._shape.is_packable else 1
        return max(min(budget, rows * longest) if rows else budget, longest)

    def _gathered(self, blocks: int) -> float:
        shape = self._shape
        return self._number * (shape.parameters if self._keeps_weights else shape.root + blocks * shape.block)

    def _head_work(self, tokens: int) -> float:
        logits, sizes = tokens * self._shape.vocabulary * (self.role not in ("critic", "reward")), self._head
        return min(logits, sizes.chunk) * self._number + 3 * min(logits, sizes.piece) * FP32


class Estimate:
    def __init__(self, config: Config, shapes: dict[str, Shape], hardware: Hardware) -> None:
        self._config, self._hardware, self._actor = config, hardware, shapes["actor"]
        roles = [role for role in FSDP_SECTIONS if role in shapes and not (role == "ref" and config.model.uses_lora)]
        self._models = [ModelMemory(role, shapes[role], config, hardware) for role in roles]
        self.resident = sum(model.resident for model in self._models)
        self.engine_weights = self._actor.parameters * hardware.number / config.rollout.tensor_model_parallel_size

    @property
    def sequence_bytes(self) -> float:
        """Of a full-length sequence in the cache. Ranks beyond the number of key heads hold copies."""
        actor, ranks = self._actor, min(self._config.rollout.tensor_model_parallel_size, self._actor.key_heads)
        per_token = 2 * max(actor.cached_layers, 1) * actor.keys * self._hardware.number
        return per_token * self._config.context_length / ranks

    def engine_bytes(self, sequences: float) -> float:
        """With a cache for that many sequences of full length."""
        return self.engine_weights + self._workspace + sequences * self.sequence_bytes

    @property
    def cached_sequences(self) -> float:
        """How many of full length the cache of one replica holds."""
        engine = (self._config.rollout.gpu_memory_utilization or 0) * self._hardware.total
        return max(0, engine - self.engine_bytes(0)) / self.sequence_bytes

    @property
    def _workspace(self) -> float:
        return min(ENGINE_WORKSPACE, SPARE_SHARE * self._hardware.memory)

    def phases(self) -> dict[str, Parts]:
        config = self._config
        found: dict[str, Parts] = {}
        engine = max((config.rollout.gpu_memory_utilization or 0) * self._hardware.total, self.engine_bytes(1))
        if config.needs_engine:
            own = {"resting models": self.resident, "engine weights": self.engine_weights}
            gathered = 2 * self._hardware.number * max(self._actor.root, self._actor.block)
            found |= {
                "generation": own | {"cache and workspace": engine - self.engine_weights},
                "sync": own | {"gathered weights": gathered},
            }
        awake = {} if config.rollout.free_cache_engine or not config.needs_engine else {"engine": engine}
        teacher = sum(
            sum(model.inference().values()) - model.resident for model in self._models if model.role == "teacher"
        )
        passes, updates = [], []
        for model in self._models:
            others = {"other models": self.resident - model.resident} | awake
            passes.append(others | model.inference())
            if model.role in UPDATE_KEYS:
                updates.append(others | model.update() | ({"teacher": teacher} if teacher else {}))
        for name, candidates in (("log-prob passes", passes), ("update", updates)):
            found[name] = max(candidates, key=lambda parts: sum(parts.values()))
        return {name: parts | {"CUDA and NCCL": self._hardware.taken} for name, parts in found.items()}

    def fits(self, spare_share: float = SPARE_SHARE) -> bool:
        """The engine's share is fixed, so only the training phases need anything spare."""
        return all(
            sum(parts.values()) <= self._hardware.memory * (1 if phase in ENGINE_PHASES else 1 - spare_share)
            for phase, parts in self.phases().items()
        )

    def host_bytes(self) -> Parts:
        """Per device. What is offloaded keeps its pinned buffers for the whole run."""
        return {
            "offloaded": sum(model.weights + model.optimizer for model in self._models) - self.resident,
            "a checkpoint's copy": sum(model.optimizer * 1.5 for model in self._models)
            * self._config.trainer.keeps_checkpoints,
            "loading a block": FP32 * max(self._actor.root, self._actor.block),
            "libraries": 4 * GIB,
        }
