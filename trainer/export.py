"""Write a checkpoint's actor as a Hugging Face folder. Needs one CPU, no Ray, and memory for one shard of 2 GiB."""

import argparse
import dataclasses
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers.core_model_loading import revert_weight_conversion

from config.errors import UserError, first_line
from config.schema import PolicyModelConfig
from config.secrets import resolved
from config.system.paths import MODEL_FOLDER, temporary_path
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture
from rollout.tokenizer import Tokenizer
from trainer.cli import run
from trainer.storage.checkpoint import Checkpoint, DamagedCheckpointError
from trainer.storage.resume import fingerprint, newest_checkpoint
from workers.checkpoint.export import write_config_and_tokenizer, write_model
from workers.checkpoint.shards import DESCRIPTION, SHARDS
from workers.models.adapter import Adapter
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.loading import file_weights, stored_blocks

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_<N> folder, or a run folder for its latest")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet, or is empty")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter, not the merged model")
    lora.add_argument("--base", help="the model to merge the adapter into, if it has moved since the run")
    options = parser.parse_args(arguments)
    out, checkpoint = options.out.expanduser().absolute(), _find_checkpoint(options.checkpoint.expanduser().absolute())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new folder.")
    adapter = checkpoint.folder / "actor" / ADAPTER_FOLDER
    if (options.adapter or options.base) and not adapter.is_dir():
        raise UserError(f"{checkpoint.folder} holds no adapter, since all weights were trained. Leave that flag out.")
    if not (checkpoint.holds_weights_of("actor") or adapter.is_dir()):
        raise UserError(f"{checkpoint.folder} holds no shards. Its model, if it saved one, is in {MODEL_FOLDER}.")
    try:
        if options.adapter:
            shutil.copytree(adapter, temporary_path(out), dirs_exist_ok=True)
            temporary_path(out).rename(out)
        else:
            _export_model(checkpoint, options.base, DTYPES[options.dtype], out)
    except (OSError, dcp.CheckpointException) as error:
        raise UserError(f"{checkpoint.folder} cannot be exported to {out}: {first_line(error)}") from None
    what = "adapter, without its base model," if options.adapter else "model"
    print(f"The {what} of step {checkpoint.record.progress.step} is in {out}")


def _export_model(checkpoint: Checkpoint, base: str | None, dtype: torch.dtype, out: Path) -> None:
    """Write the actor's full weights to `out`. A LoRA adapter is merged into its base model."""
    actor, settings = checkpoint.folder / "actor", checkpoint.record.config["actor_rollout_ref"]["model"]
    source, model = (
        actor / DESCRIPTION,
        PolicyModelConfig(base or resolved(settings["path"]), settings["trust_remote_code"]),
    )
    architecture, tokenizer = read_architecture(source, model), Tokenizer(source, model)
    architecture.dtype = dtype
    meta_model = build_meta_model(architecture, dtype, model.trust_remote_code)
    if (actor / ADAPTER_FOLDER).is_dir():
        folder = model_folder(model.path, "--base")
        if fingerprint(folder) != checkpoint.record.fingerprints["actor"]:
            raise UserError(f"{model.path} has other weights than the adapter was trained on. Name those with --base.")
        adapter = Adapter(meta_model, dataclasses.replace(model, lora_adapter_path=str(actor / ADAPTER_FOLDER)))
        weights = file_weights(meta_model, folder, adapter, checkpoint_names=True)
    else:
        weights = _checkpoint_weights(meta_model, actor / SHARDS)
    write_model(weights, lambda target: write_config_and_tokenizer(architecture, tokenizer, source, target), out)


def _find_checkpoint(path: Path) -> Checkpoint:
    path = path.parent if path.name == "actor" else path
    try:
        return newest_checkpoint(path, ["actor"]) or Checkpoint.open(path, ["actor"])
    except DamagedCheckpointError as error:
        raise UserError(f"{error}. Name a complete global_step_<N> folder, or a run folder.") from None


def _checkpoint_weights(meta_model: Any, shards: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the checkpoint's tensors under their Hugging Face names, loading one block at a time."""
    for block in stored_blocks(meta_model):
        tensors = {name: torch.empty_like(tensor, device="cpu") for name, tensor in block.items()}
        with warnings.catch_warnings(action="ignore"):  # torch warns that there is no process group.
            dcp.load({f"model/{name}": tensor for name, tensor in tensors.items()}, checkpoint_id=shards, no_dist=True)
        yield from revert_weight_conversion(meta_model, tensors).items()


if __name__ == "__main__":
    run(main)
