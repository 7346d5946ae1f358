"""Check that the run folder is writable, and has space for what the run will write."""

import shutil
from typing import NamedTuple

from config.findings import Finding
from config.schema import ACTOR_ROLE, Config
from tandem_internal.paths import by_step, is_writable, nearest_existing
from workers.roles import Roles, saved_contents

# A checkpoint holds fp32 weights, Adam's two fp32 moments, and the exported weights in bf16.
BYTES_PER_PARAMETER = {"model": 4, "optimizer": 8, "extra": 0, "hf_model": 2}


class ParameterCounts(NamedTuple):
    """A model's parameter counts: all of them, and those that are trained."""

    total: int
    trained: int


def folder_finding(config: Config, roles: Roles, sizes: dict[str, ParameterCounts]) -> Finding:
    """Compare the free space with the checkpoints and the final model of the roles in `sizes`."""
    folder = config.trainer.run_folder
    if not is_writable(folder):
        return Finding(
            "folder",
            "fail",
            f"trainer.default_local_dir: cannot write to {folder}. Choose another.",
        )
    final_model = BYTES_PER_PARAMETER["hf_model"] * sizes[ACTOR_ROLE].total if sizes else 0
    checkpoint = _checkpoint_bytes(roles, sizes) if config.trainer.keeps_checkpoints else 0
    free = shutil.disk_usage(nearest_existing(folder)).free
    text = (
        f"{folder} has {free / 2**30:,.1f} GiB free; a checkpoint takes {checkpoint / 2**30:,.1f} "
        f"and the final model {final_model / 2**30:,.1f}."
    )
    # The oldest checkpoint is deleted only once its successor is complete.
    if free >= final_model + checkpoint * ((config.trainer.checkpoints_kept or 1) + 1):
        return Finding("folder", "pass", text)
    # A run that already has checkpoints only gets a warning, since space may be freed before its
    # next save.
    can_start = free >= max(checkpoint, final_model) or by_step(folder)
    return Finding(
        "folder",
        "warn" if can_start else "fail",
        f"{text} Free some space, lower trainer.max_actor_ckpt_to_keep, or choose another "
        "trainer.default_local_dir.",
    )


def _checkpoint_bytes(roles: Roles, sizes: dict[str, ParameterCounts]) -> int:
    contents = saved_contents(roles)
    for role in roles.values():
        if role.follows:  # Its weights are saved beside those that it follows.
            contents[role.follows] = [*contents[role.follows], "model"]
    return sum(
        BYTES_PER_PARAMETER[part] * (size.total if part == "hf_model" else size.trained)
        for name, size in sizes.items()
        for part in contents.get(name, ())
    )
