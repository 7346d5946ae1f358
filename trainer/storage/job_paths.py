"""Keep a job's results out of the temporary folder in which `ray job submit` runs it."""

import glob
import os
from contextlib import suppress
from pathlib import Path

import psutil

from config.log import log
from config.schema import DISTILLATION, MODEL, REWARD_MODEL, ROLLOUT, TEACHERS, Config
from config.schema.environments import key_in

WORKSPACE = f"{ROLLOUT}.agent.workspace"
OUTPUTS = (
    "trainer.default_local_dir",
    "trainer.rollout_data_dir",
    "trainer.validation_data_dir",
    "global_profiler.save_path",
)
# Ray leaves what git ignores out of the copy, and that often is the data.
INPUTS = (
    f"{MODEL}.path",
    f"{MODEL}.lora_adapter_path",
    "critic.model.path",
    "critic.model.lora_adapter_path",
    f"{REWARD_MODEL}.model_path",
    f"{DISTILLATION}.teacher_path",
    "trainer.resume_from_path",
    "data.image_dir",
    f"{WORKSPACE}.files",
    f"{WORKSPACE}.tests",
)
INPUT_LISTS = (
    "data.train_files",
    "data.val_files",
    "trainer.replay_episodes",
    f"{WORKSPACE}.mounts",
)


def with_persistent_paths(config: Config) -> Config:
    """Return the config with its relative paths moved out of Ray's copy of the working directory.

    Outputs always move. An input moves only if the copy lacks it and the original folder has it.
    """
    if "working_dir_files" not in Path.cwd().parts:
        return config
    base = _folder_of_ray_start()

    def persistent(path: str) -> str:
        return str(base / Path(path).expanduser())

    def input_path(path: str) -> str:
        return persistent(path) if not glob.glob(path) and glob.glob(persistent(path)) else path  # noqa: PTH207

    values: dict[str, object] = {
        key: persistent(config.value(key)) for key in OUTPUTS if config.value(key)
    }
    teachers = [f"{TEACHERS}.{name}.model_path" for name in config.distillation.teachers]
    inputs = [*INPUTS, *teachers]
    values |= {key: input_path(config.value(key)) for key in inputs if config.value(key)}
    values |= {key: list(map(input_path, config.value(key))) for key in INPUT_LISTS}
    for name, own in config.environments.items():
        single = [key for key in INPUTS if own.get(key)]
        values |= {key_in(name, key): input_path(own[key]) for key in single}
        lists = [key for key in INPUT_LISTS if key in own]
        values |= {key_in(name, key): list(map(input_path, own[key])) for key in lists}
    if changed := [f"{key}={value}" for key, value in values.items() if value != config.value(key)]:
        log.warning(
            "note: This job runs in Ray's temporary copy of the working directory, so relative "
            "paths start where Ray was started: %s. Use absolute paths to choose.",
            ", ".join(changed),
        )
    return config.with_values(values)


def _folder_of_ray_start() -> Path:
    """Guess the folder from which the job was submitted.

    Ray does not say, but is usually started in the same one.
    """
    with suppress(psutil.Error, StopIteration):
        raylet = next(parent for parent in psutil.Process().parents() if parent.name() == "raylet")
        folder = Path(raylet.cwd())
        if folder != Path("/") and os.access(folder, os.W_OK):
            return folder
    return Path.home()
