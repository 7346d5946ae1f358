"""Settings for the run itself: devices, length, checkpoints, logging, profiling and timeouts."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.modes import ModeConfig


@dataclass(frozen=True)
class TrainerConfig:
    """The `trainer` section: devices, run length, validation, checkpoints, logging and timeouts."""

    device: Literal["cuda", "cpu"] = setting("cuda")
    """Type of device that the workers use."""
    launcher: Literal["ray", "local"] = setting("ray")
    """Where the workers run: ray uses Ray actors, and local uses the driver's process, for one
    device only."""
    nnodes: int = setting(1, at_least=1)
    """Number of nodes."""
    n_gpus_per_node: int | None = setting(None, at_least=1)
    """Number of workers per node; null is one per GPU, or a single worker on a CPU."""
    v1: ModeConfig = section(ModeConfig)
    precision: Literal["auto", "bf16", "fp16", "fp32"] = setting("auto")
    """Compute precision; auto chooses bf16 if the hardware supports it, and otherwise fp16 with
    loss scaling on a GPU and fp32 on a CPU."""
    gpu_memory_gb: float | None = setting(None, above=0)
    """Memory per device in GiB that the memory planner assumes; null uses the GPU's actual
    memory."""
    seed: int = setting(1, at_least=0)
    """Seed for sampling."""
    total_epochs: int = setting(30, at_least=1)
    """Maximum number of epochs over the training data."""
    total_training_steps: int | None = setting(None, at_least=1)
    """Maximum number of training steps."""
    critic_warmup: int = setting(0, at_least=0)
    """First step at which the actor is updated; earlier steps train only the critic."""
    val_before_train: bool = setting(True)
    """Validate before the first training step."""
    test_freq: int = setting(-1)
    """Validate every this many steps. A run that validates at all also does so after its last
    step."""
    val_only: bool = setting(False)
    """Validate once and exit without training."""
    save_freq: int | None = setting(None)
    """Save a checkpoint every this many steps; null uses save_interval_s, and 0 or less saves only
    the final model."""
    save_interval_s: float = setting(1800.0, above=0)
    """Seconds between checkpoints when save_freq is null."""
    max_actor_ckpt_to_keep: int | None = setting(None, at_least=1)
    """Number of most recent checkpoints to keep; null keeps all if save_freq is set, and otherwise
    2."""
    max_critic_ckpt_to_keep: int | None = setting(None, at_least=1)
    """Number of most recent checkpoints that keep their critic; null is all."""
    best_metric: str | None = setting(None)
    """Validation metric that selects the best model, which is kept as best_step_<N>."""
    best_metric_mode: Literal["max", "min"] = setting("max")
    """Whether the highest or the lowest value of best_metric is best."""
    resume_mode: Literal["auto", "disable", "resume_path"] = setting("auto")
    """How to resume: auto uses the run folder's latest checkpoint, or else resume_from_path if that
    is set."""
    resume_from_path: str | None = setting(None)
    """Checkpoint folder to resume from, named global_step_<N>."""
    max_restarts: int = setting(2, at_least=0)
    """Maximum restarts since the last checkpoint after a worker dies, hangs or runs out of
    memory."""
    log_val_generations: int = setting(0, at_least=0)
    """Number of validation samples that are sent to the loggers."""
    rollout_data_dir: str | None = setting(None)
    """Folder to which each step's responses are written, as <step>.jsonl."""
    validation_data_dir: str | None = setting(None)
    """Folder to which validation responses are written, as <step>.jsonl."""
    sampled_groups: int | None = setting(None, at_least=0, at_most=64)
    """Number of random groups per step whose episodes are kept, beside the best, the worst and
    failures; null is about 128 episodes, or fewer long ones, and 0 keeps no text."""
    save_episodes: list[int] = setting([], at_least=1)
    """Steps whose episodes are saved, as episodes/step_<N>.npz."""
    replay_episodes: list[str] = setting([])
    """Files from save_episodes to train on, one after the other, without a rollout engine."""
    plugins: list[str] = setting([])
    """Python files that register estimators, losses, settings, callbacks or loggers."""
    callbacks: list[str] = setting([])
    """Names of registered callbacks, which are called after each step."""
    group_name: str | None = setting(None)
    """Name of the run's group in Weights & Biases."""
    project_name: str = setting("tandem")
    """Project name, used by the loggers and in the default run folder."""
    experiment_name: str = setting("default")
    """Run name, used by the loggers and in the default run folder."""
    default_local_dir: str = setting(
        "checkpoints/${trainer.project_name}/${trainer.experiment_name}"
    )
    """Run folder, which holds checkpoints, metrics and logs."""
    logger: list[str] = setting(["console"])
    """Loggers that receive the metrics, such as console or wandb. metrics.jsonl is always
    written."""
    logger_timeout_s: float = setting(120.0, above=0)
    """Timeout in seconds for the loggers to finish at the end of the run."""
    ray_wait_register_center_timeout: float = setting(300.0, above=0)
    """Timeout in seconds for devices to become available and workers to start."""
    probe_timeout_s: float = setting(120.0, above=0)
    """Timeout in seconds for each check of a node, a device or the collectives, and for a bucket of
    weights."""
    model_check: Literal["stop", "warn", "skip"] = setting("stop")
    """What happens if, before step 1, the engine's log-probs are not the trainer's or the tokenizer
    changes text."""
    load_timeout_s: float = setting(3600.0, above=0)
    """Timeout in seconds for each of: importing libraries, starting the engine and loading the
    models."""
    stall_timeout_s: float = setting(1200.0, above=0)
    """Seconds without progress after which a step is considered hung."""

    def name_problems(self) -> Iterator[str]:
        """Yield why the run's names cannot be parts of the run folder's and the loggers' paths."""
        names = {"project_name": self.project_name, "experiment_name": self.experiment_name}
        for key, name in names.items():
            if ".." in name.split("/"):
                yield (
                    f"trainer.{key}={name!r} would lead out of the folder that it is put in. Leave "
                    "out the `..`; trainer.default_local_dir chooses another folder."
                )
            elif not name.strip("./ ") or not name.isprintable():
                yield (
                    f"trainer.{key}={name!r} cannot name a folder. Use printable text, such as "
                    "first-try."
                )

    @property
    def run_folder(self) -> Path:
        """The absolute path of `default_local_dir`."""
        return Path(self.default_local_dir).expanduser().absolute()

    @property
    def keeps_checkpoints(self) -> bool:
        """Whether the run saves checkpoints from which it can resume."""
        return not (self.val_only or self.replay_episodes) and (
            self.save_freq is None or self.save_freq > 0
        )

    @property
    def checkpoints_kept(self) -> int | None:
        """The number of most recent checkpoints to keep, or None for all."""
        default = 2 if self.save_freq is None else None
        return self.max_actor_ckpt_to_keep or default


@dataclass(frozen=True)
class ProfilerConfig:
    """The `global_profiler` section: which steps are profiled, and where the traces go."""

    steps: list[int] = setting([], at_least=1)
    """Steps for which each rank writes a profiler trace. trainer.profile_steps is another name for
    this key."""
    tool: str | None = setting("torch")
    """Profiler to use; only torch is supported."""
    save_path: str | None = setting(None)
    """Folder for the traces; null is the folder named profile in the run folder."""


@dataclass(frozen=True)
class RayConfig:
    """The `ray_kwargs` section, which is passed through to Ray."""

    ray_init: dict[str, Any] = setting({})
    """Extra keyword arguments for ray.init."""
