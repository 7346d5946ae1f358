"""Settings of the run: devices, length, checkpoints, logging and deadlines."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from config.schema.fields import setting


@dataclass(frozen=True)
class TrainerConfig:
    device: Literal["cuda", "cpu"] = setting("cuda", "Where the workers compute")
    launcher: Literal["ray", "local"] = setting(
        "ray", "Where the workers run: in Ray's processes, or, for one device, in the driver's own process"
    )
    nnodes: int = setting(1, "Nodes", at_least=1)
    n_gpus_per_node: int | None = setting(
        None, "Workers per node; null is every GPU, or one worker on a CPU", at_least=1
    )
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "Precision of computation; auto is bf16 where the hardware has it"
    )
    gpu_memory_gb: float | None = setting(None, "GiB per device to plan for; null is the GPU's own", above=0)
    seed: int = setting(1, "Seed of sampling", at_least=0)
    total_epochs: int = setting(30, "Limit on passes over the training rows", at_least=1)
    total_training_steps: int | None = setting(None, "Limit on steps", at_least=1)
    critic_warmup: int = setting(0, "First step at which the actor is updated", at_least=0)
    val_before_train: bool = setting(True, "Validate before the first step")
    test_freq: int = setting(-1, "Steps between validations, with one after the last step; 0 or less is none")
    val_only: bool = setting(False, "Validate once and stop")
    save_freq: int | None = setting(
        None, "Steps between checkpoints; null goes by save_interval_s, and 0 or less writes just the final model"
    )
    save_interval_s: float = setting(1800.0, "Seconds between checkpoints while save_freq is null", above=0)
    max_actor_ckpt_to_keep: int | None = setting(
        None, "How many of the newest are kept; null is all if save_freq is set, and else 2", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = setting(None, "How many of those keep their critic; null is all", at_least=1)
    best_metric: str | None = setting(None, "Validation metric by which the best model is kept, as best_step_<N>")
    best_metric_mode: Literal["max", "min"] = setting("max", "Which end of that metric is best")
    resume_mode: Literal["auto", "disable", "resume_path"] = setting(
        "auto", "auto goes on from the run folder's last checkpoint, or else from resume_from_path if that is set"
    )
    resume_from_path: str | None = setting(None, "A checkpoint's folder, global_step_<N>")
    max_restarts: int = setting(
        2, "Recoveries from a dead, hung or out-of-memory worker since the last checkpoint", at_least=0
    )
    log_val_generations: int = setting(0, "Validation samples sent to the loggers", at_least=0)
    rollout_data_dir: str | None = setting(None, "Folder for each step's responses, as <step>.jsonl")
    validation_data_dir: str | None = setting(None, "The same for validation")
    sampled_groups: int = setting(
        4, "Groups of a step that are kept for the report; 0 keeps no text", at_least=0, at_most=64
    )
    save_episodes: list[int] = setting([], "Steps whose episodes are saved, as episodes/step_<N>.npz", at_least=1)
    replay_episodes: list[str] = setting([], "Such files, to train on one after the other without an engine")
    plugins: list[str] = setting([], "Python files that register estimators, losses or loggers")
    group_name: str | None = setting(None, "Group of runs, for wandb")
    project_name: str = setting("tandem", "Project, for loggers and the run folder")
    experiment_name: str = setting("default", "Run, for loggers and the run folder")
    default_local_dir: str = setting("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder")
    logger: list[str] = setting(["console"], "Where metrics go, beside metrics.jsonl")
    logger_timeout_s: float = setting(120.0, "Seconds that the loggers get to finish at the end", above=0)
    ray_wait_register_center_timeout: float = setting(300.0, "Seconds to wait for devices and workers", above=0)
    probe_timeout_s: float = setting(120.0, "Seconds for each probe of a node, a device or the collectives", above=0)
    load_timeout_s: float = setting(
        3600.0, "Seconds each for the imports, the engine's start and loading models", above=0
    )
    stall_timeout_s: float = setting(1200.0, "Seconds without progress after which a step counts as hung", above=0)

    @property
    def run_folder(self) -> Path:
        return Path(self.default_local_dir).expanduser().absolute()

    @property
    def keeps_checkpoints(self) -> bool:
        return not (self.val_only or self.replay_episodes) and (self.save_freq is None or self.save_freq > 0)

    @property
    def checkpoints_kept(self) -> int | None:
        return self.max_actor_ckpt_to_keep or (2 if self.save_freq is None else None)


@dataclass(frozen=True)
class ProfilerConfig:
    steps: list[int] = setting([], "Steps of which each rank writes a trace; also trainer.profile_steps", at_least=1)
    tool: str | None = setting("torch", "The profiler, which must be torch")
    save_path: str | None = setting(None, "Folder for the traces; null is profile in the run folder")


@dataclass(frozen=True)
class RayConfig:
    ray_init: dict[str, Any] = setting({}, "Further arguments for ray.init")
