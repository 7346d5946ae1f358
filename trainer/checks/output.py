"""Check that the run folder is writable, and has space for what the run will write."""

import shutil
from typing import NamedTuple

from config.findings import Finding
from config.schema import Config
from tandem_internal.paths import by_step, is_writable, nearest_existing

# A checkpoint holds fp32 weights, Adam's two fp32 moments, and the exported weights in bf16.
BYTES_PER_PARAMETER = {"model": 4, "optimizer": 8, "extra": 0, "hf_model": 2}


class ParameterCounts(NamedTuple):
    """A model's parameter counts: all of them, and those that are trained."""

    total: int
    trained: int


def folder_finding(config: Config, sizes: dict[str, ParameterCounts]) -> Finding:
    """Compare the free space with the checkpoints and the final model.

    `sizes` has the roles that are trained.
    """
    folder = config.trainer.run_folder
    if not is_writable(folder):
        return Finding(
            "folder",
            "fail",
            f"trainer.default_local_dir: cannot write to {folder}. Choose another.",
        )
    actor, contents = sizes.get("actor", ParameterCounts(0, 0)), config.saved_contents(list(sizes))
    final_model = BYTES_PER_PARAMETER["hf_model"] * actor.total
    checkpoint = sum(
        BYTES_PER_PARAMETER[part]
        * (sizes[role].total if part == "hf_model" else sizes[role].trained)
        for role, parts in contents.items()
        for part in parts
    )
    if checkpoint and config.distillation and config.distillation.has_ema_teacher:
        checkpoint += BYTES_PER_PARAMETER["model"] * actor.trained
    free = shutil.disk_usage(nearest_existing(folder)).free
    text = (
        f"{folder} has {free / 2**30:,.1f} GiB free; a checkpoint takes {checkpoint / 2**30:,.1f} "
    )
    text += f"and the final model {final_model / 2**30:,.1f}."
    # The oldest checkpoint is deleted only once its successor is complete.
    if free >= final_model + checkpoint * ((config.trainer.checkpoints_kept or 1) + 1):
        return Finding("folder", "pass", text)
    fix = (
        "Free some space, lower trainer.max_actor_ckpt_to_keep, or choose another "
        "trainer.default_local_dir."
    )
    # A run that already has checkpoints only gets a warning, since space may be freed before its
    # next save.
    can_start = free >= max(checkpoint, final_model) or by_step(folder)
    return Finding("folder", "warn" if can_start else "fail", f"{text} {fix}")
