"""The part of a run's config that generation reads."""

from dataclasses import dataclass

from config.schema import Config, DataConfig, Mode, PolicyModelConfig, RolloutConfig
from config.schema.session import SessionConfig

DEFAULT_GPU_MEMORY_UTILIZATION = 0.7


@dataclass(frozen=True)
class AdapterLimits:
    """The room that an engine keeps for the LoRA adapters that requests name."""

    most_at_once: int
    """How many are on the device. The requests of further ones wait."""
    max_rank: int

    @staticmethod
    def of(session: SessionConfig) -> "AdapterLimits | None":
        """Return a session's limits. Only one with LoRA has a largest rank."""
        most_at_once, max_rank = session.max_running_adapters, session.max_rank
        return AdapterLimits(most_at_once, max_rank) if max_rank else None


@dataclass(frozen=True)
class EngineSettings:
    """The settings with which an engine starts and samples."""

    name: str
    """The engine to start, "vllm" or "hf". It is never "auto"."""
    model: PolicyModelConfig
    rollout: RolloutConfig
    data: DataConfig
    context_length: int
    on_gpu: bool
    seed: int
    timeout_s: float
    stall_timeout_s: float
    has_images: bool
    mode: Mode
    has_own_devices: bool
    records_experts: bool
    """Whether the engine returns the experts that it chooses."""
    adapters: AdapterLimits | None = None
    """With None, no request may name an adapter."""

    @staticmethod
    def of(config: Config, name: str) -> "EngineSettings":
        config = config.widest
        trainer, timeout_s = config.trainer, config.actor_rollout_ref.nccl_timeout
        return EngineSettings(
            name,
            config.model,
            config.rollout,
            config.data,
            config.context_length,
            on_gpu=trainer.device == "cuda",
            seed=trainer.seed,
            timeout_s=timeout_s,
            stall_timeout_s=trainer.stall_timeout_s,
            has_images=config.has_images,
            mode=config.mode,
            has_own_devices=config.has_separate_engines,
            records_experts=config.actor.router_replay.mode == "R3" and not trainer.val_only,
            adapters=AdapterLimits.of(config.session),
        )

    @property
    def sleeps(self) -> bool:
        """Whether the engine gives up its memory while the models compute."""
        return self.rollout.free_cache_engine and not self.has_own_devices

    @property
    def keeps_kv_cache(self) -> bool:
        """Whether running requests stay in the engine while its weights change."""
        return self.rollout.keep_kv_cache and not self.sleeps

    @property
    def gpu_memory_utilization(self) -> float:
        return self.rollout.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
