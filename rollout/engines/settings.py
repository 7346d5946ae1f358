"""The part of a run's config that generation reads."""

from dataclasses import dataclass

from config.schema import Config, DataConfig, PolicyModelConfig, RolloutConfig

DEFAULT_GPU_MEMORY_UTILIZATION = 0.7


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
    has_images: bool

    @staticmethod
    def of(config: Config, name: str) -> "EngineSettings":
        trainer, timeout_s = config.trainer, config.actor_rollout_ref.nccl_timeout
        sections = config.model, config.rollout, config.data
        on_gpu = trainer.device == "cuda"
        return EngineSettings(
            name, *sections, config.context_length, on_gpu, trainer.seed, timeout_s, config.has_images
        )

    @property
    def gpu_memory_utilization(self) -> float:
        return self.rollout.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
