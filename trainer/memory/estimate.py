"""Bytes per device in each phase of a step. `benchmarks.memory_estimate` holds the update's against torch's tracker."""

import math
from dataclasses import dataclass

from config.schema import FSDP_SECTIONS, Config, FsdpConfig, ModelConfig
from trainer.dispatch import PASS_KEYS, TOKEN_BUDGET, UPDATE_KEYS
from trainer.memory.shape import Shape
from workers.device import GIB
from workers.head import SIZES
from workers.sharded_model import WHOLE_SHARE, keeps_weights

Parts = dict[str, float]
RESERVE = 2.5 * GIB
"""For the CUDA context, NCCL, captured graphs and fragmentation. It is a guess: none of that shows without a GPU."""
ENGINE_WORKSPACE = 1.5 * GIB
FP32 = 4


@dataclass(frozen=True)
class Hardware:
    devices: int
    memory: float
    """Of one, in bytes."""
    number: int = 2
    """Bytes of one in computation."""


class ModelMemory:
    def __init__(self, role: str, shape: Shape, config: Config, hardware: Hardware) -> None:
        self.role, self._shape, self._config, self._number = role, shape, config, hardware.number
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
        room = WHOLE_SHARE * hardware.memory - shape.parameters * hardware.number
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
        kept = min(tokens * shape.vocabulary, SIZES["cuda"].kept) * number * (self.role == "actor")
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
        """A sequence over the budget goes alone."""
        budget = self._config.value(f"{keys}_max_token_len_per_gpu") or TOKEN_BUDGET["cuda"]
        return max(budget, math.ceil(self._config.context_length / self._fsdp.ulysses_sequence_parallel_size))

    def _gathered(self, blocks: int) -> float:
        shape = self._shape
        return self._number * (shape.parameters if self._keeps_weights else shape.root + blocks * shape.block)

    def _head_work(self, tokens: int) -> float:
        logits, sizes = tokens * self._shape.vocabulary * (self.role not in ("critic", "reward")), SIZES["cuda"]
        return min(logits, sizes.chunk) * self._number + 2 * min(logits, sizes.piece) * FP32


class Estimate:
    def __init__(self, config: Config, shapes: dict[str, Shape], hardware: Hardware) -> None:
        self._config, self._hardware, self._actor = config, hardware, shapes["actor"]
        roles = [role for role in FSDP_SECTIONS if role in shapes and not (role == "ref" and config.model.uses_lora)]
        self._models = [ModelMemory(role, shapes[role], config, hardware) for role in roles]
        self.resident = sum(model.resident for model in self._models)
        self.engine_weights = self._actor.parameters * hardware.number / config.rollout.tensor_model_parallel_size

    def engine_bytes(self, sequences: float) -> float:
        """With a cache for that many sequences of full length."""
        cached = 2 * self._actor.layers * self._actor.keys * self._hardware.number
        tokens = sequences * self._config.context_length / self._config.rollout.tensor_model_parallel_size
        return self.engine_weights + ENGINE_WORKSPACE + cached * tokens

    def phases(self) -> dict[str, Parts]:
        config = self._config
        found: dict[str, Parts] = {}
        engine = max((config.rollout.gpu_memory_utilization or 0) * self._hardware.memory, self.engine_bytes(1))
        if config.needs_engine:
            own = {"resting models": self.resident, "engine weights": self.engine_weights}
            gathered = 2 * self._hardware.number * max(self._actor.root, self._actor.block)
            found |= {
                "generation": own | {"engine cache": engine - self.engine_weights},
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
        return {name: parts | {"reserve": RESERVE} for name, parts in found.items()}

    @property
    def fits(self) -> bool:
        return all(sum(parts.values()) <= self._hardware.memory for parts in self.phases().values())

    def host_bytes(self) -> Parts:
        """Per device."""
        return {
            "offloaded": sum(model.weights + model.optimizer for model in self._models) - self.resident,
            "a checkpoint's copy": sum(model.optimizer * 1.5 for model in self._models)
            * self._config.trainer.keeps_checkpoints,
            "loading a block": FP32 * max(self._actor.root, self._actor.block),
            "libraries": 4 * GIB,
        }
