"""Whether the run folder can take what the run will write."""

import shutil
from typing import NamedTuple

from config.findings import Finding
from config.schema import Config
from config.system.paths import by_step, is_writable, nearest_existing

# Per parameter: fp32 weights, Adam's two moments, and weights in bf16.
BYTES = {"model": 4, "optimizer": 8, "extra": 0, "hf_model": 2}


class Size(NamedTuple):
    """In parameters."""

    whole: int
    trained: int


def folder_finding(config: Config, sizes: dict[str, Size]) -> Finding:
    """`sizes` has the roles that train."""
    trainer = config.trainer
    folder = trainer.run_folder
    if not is_writable(folder):
        return Finding("folder", "fail", f"trainer.default_local_dir: cannot write to {folder}. Choose another.")
    actor, contents = sizes.get("actor", Size(0, 0)), config.saved_contents(list(sizes))
    model = BYTES["hf_model"] * actor.whole
    one = sum(
        BYTES[part] * (sizes[role].whole if part == "hf_model" else sizes[role].trained)
        for role, parts in contents.items()
        for part in parts
    )
    if one and config.distillation and config.distillation.teacher_follows:
        one += BYTES["model"] * actor.trained
    free = shutil.disk_usage(nearest_existing(folder)).free
    text = f"{folder} has {free / 2**30:,.1f} GiB free; a checkpoint takes {one / 2**30:,.1f} "
    text += f"and the final model {model / 2**30:,.1f}."
    # The oldest checkpoint goes only once its successor is whole.
    if free >= model + one * ((trainer.checkpoints_kept or 1) + 1):
        return Finding("folder", "pass", text)
    fix = "Make room, lower trainer.max_actor_ckpt_to_keep, or choose another trainer.default_local_dir."
    # A run that is under way is better off training: room may be made before its next save.
    return Finding("folder", "warn" if free >= max(one, model) or by_step(folder) else "fail", f"{text} {fix}")
