"""Write a checkpoint's actor as a Hugging Face folder. Needs one CPU, no Ray, and memory for one shard of 2 GiB."""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers.core_model_loading import revert_weight_conversion

from config.errors import UserError, first_line
from config.schema import PolicyModelConfig
from rollout.skeleton import build_skeleton, read_architecture
from rollout.tokenizer import Tokenizer
from trainer.checkpoint import MODEL_FOLDER, Checkpoint, DamagedError
from trainer.cli import run
from trainer.resume import newest_checkpoint
from workers.export import write_description, write_model
from workers.loading import stored_blocks
from workers.shards import DESCRIPTION, SHARDS

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_<N> folder, or a run folder for its latest")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet, or is empty")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    options = parser.parse_args(arguments)
    out, checkpoint = options.out.expanduser().absolute(), _find(options.checkpoint.expanduser().absolute())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new folder.")
    if not checkpoint.holds_weights_of("actor"):
        raise UserError(f"{checkpoint.folder} holds no shards. Its model, if it saved one, is in {MODEL_FOLDER}.")
    source = checkpoint.folder / "actor" / DESCRIPTION
    model = PolicyModelConfig(
        trust_remote_code=checkpoint.record.config["actor_rollout_ref"]["model"]["trust_remote_code"]
    )
    architecture, tokenizer = read_architecture(source, model), Tokenizer(source, model)
    architecture.dtype = DTYPES[options.dtype]
    weights = _weights(
        build_skeleton(architecture, architecture.dtype, model.trust_remote_code), source.with_name(SHARDS)
    )
    try:
        write_model(weights, lambda target: write_description(architecture, tokenizer, source, target), out)
    except (OSError, dcp.CheckpointException) as error:
        raise UserError(f"{checkpoint.folder} cannot be exported to {out}: {first_line(error)}") from None
    print(f"The model of step {checkpoint.record.progress.step} is in {out}")


def _find(path: Path) -> Checkpoint:
    path = path.parent if path.name == "actor" else path
    try:
        return newest_checkpoint(path, ["actor"]) or Checkpoint.open(path, ["actor"])
    except DamagedError as error:
        raise UserError(f"{error}. Name a whole global_step_<N> folder, or a run folder.") from None


def _weights(skeleton: Any, shards: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for block in stored_blocks(skeleton):
        tensors = {name: torch.empty_like(tensor, device="cpu") for name, tensor in block.items()}
        with warnings.catch_warnings(action="ignore"):  # That there is no process group.
            dcp.load({f"model/{name}": tensor for name, tensor in tensors.items()}, checkpoint_id=shards, no_dist=True)
        yield from revert_weight_conversion(skeleton, tensors).items()


if __name__ == "__main__":
    run(main)
