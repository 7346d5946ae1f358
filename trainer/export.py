"""Write a checkpoint's actor as a Hugging Face folder. Needs one CPU, no Ray, and memory for one shard of 2 GiB."""

import argparse
import dataclasses
import functools
import itertools
import shutil
import warnings
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from transformers.core_model_loading import revert_weight_conversion

from config.errors import UserError, first_line
from config.log import log
from config.schema import PolicyModelConfig
from config.secrets import resolved
from config.system.paths import MODEL_FOLDER, temporary_path
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture, stored_tensors
from rollout.models.vision import tower_prefixes
from rollout.tokenizer import Tokenizer
from trainer.cli import run
from trainer.plugins import import_plugin
from trainer.storage.checkpoint import Checkpoint, DamagedCheckpointError
from trainer.storage.resume import fingerprint, newest_checkpoint
from workers.checkpoint.export import write_model
from workers.checkpoint.shards import DESCRIPTION, SHARDS, stored_key
from workers.checkpoint.source import in_layout_of, write_description
from workers.models.adapter import Adapter
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.loading import file_weights, stored_blocks

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
WITHOUT_SOURCE = (
    "Without the model that the run started from, the export has transformers' default tensor names, and lacks any "
    "layers that training does not hold, such as those for multi-token prediction."
)
Block = Iterable[tuple[str, torch.Tensor]]


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a global_step_<N> folder, or a run folder for its latest")
    parser.add_argument("out", type=Path, help="a folder that does not exist yet, or is empty")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument("--adapter", action="store_true", help="write a LoRA run's adapter, not the merged model")
    lora.add_argument("--base", help="the model that the run started from, if it has moved since")
    options = parser.parse_args(arguments)
    out, checkpoint = options.out.expanduser().absolute(), _find_checkpoint(options.checkpoint.expanduser().absolute())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new folder.")
    adapter = checkpoint.folder / "actor" / ADAPTER_FOLDER
    if options.adapter and not adapter.is_dir():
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
    _load_plugins_of(checkpoint)
    actor, settings = checkpoint.folder / "actor", checkpoint.record.config["actor_rollout_ref"]["model"]
    model = PolicyModelConfig(base or resolved(settings["path"]), settings["trust_remote_code"])
    architecture, tokenizer = read_architecture(actor / DESCRIPTION, model), Tokenizer(actor / DESCRIPTION, model)
    build = functools.partial(build_meta_model, architecture, dtype, model.trust_remote_code)
    meta_model, source = build(), None
    if (actor / ADAPTER_FOLDER).is_dir():
        source = _source(checkpoint, model.path)
        adapter = Adapter(meta_model, dataclasses.replace(model, lora_adapter_path=str(actor / ADAPTER_FOLDER)))
        blocks: Iterable[Block] = [file_weights(meta_model, source, adapter, checkpoint_names=False)]
    else:
        stored = dcp.FileSystemReader(actor / SHARDS).read_metadata().state_dict_metadata
        blocks = _checkpoint_blocks(meta_model, actor / SHARDS, stored)
        try:
            source = _source(checkpoint, model.path)
        except UserError as error:
            if base or any(f"model/{name}" not in stored for name in stored_tensors(meta_model)):
                raise
            log.warning("warning: %s\n%s", error, WITHOUT_SOURCE)
            blocks = (revert_weight_conversion(meta_model, dict(block)).items() for block in blocks)
    weights = itertools.chain.from_iterable(blocks)
    describe = functools.partial(write_description, model, tokenizer, dtype)
    write_model(in_layout_of(source, build(), weights) if source else weights, describe, out)


def _load_plugins_of(checkpoint: Checkpoint) -> None:
    """Load the run's plugins, since one may hold the model's spec. Most do not, so one that fails is left out."""
    for file in checkpoint.record.config["trainer"].get("plugins", ()):
        try:
            import_plugin(Path(resolved(file)).expanduser().absolute())
        except UserError as error:
            log.warning("warning: %s\nThe export needs this plugin only if it registers the model's spec.", error)


def _source(checkpoint: Checkpoint, path: str) -> Path:
    """Return the folder of the model that the run started from."""
    folder = model_folder(path, "--base")
    if fingerprint(folder) != checkpoint.record.fingerprints["actor"]:
        raise UserError(f"{path} has other weights than the run started from. Name those with --base.")
    return folder


def _find_checkpoint(path: Path) -> Checkpoint:
    path = path.parent if path.name == "actor" else path
    try:
        return newest_checkpoint(path, ["actor"]) or Checkpoint.open(path, ["actor"])
    except DamagedCheckpointError as error:
        raise UserError(f"{error}. Name a complete global_step_<N> folder, or a run folder.") from None


def _checkpoint_blocks(meta_model: Any, shards: Path, stored: Container[str]) -> Iterator[Block]:
    """Yield the checkpoint's tensors one block at a time. It may lack the towers of a multimodal model."""
    in_towers = tower_prefixes(meta_model)
    for block in stored_blocks(meta_model):
        keys = {name: stored_key(f"model/{name}", stored) for name in block}
        keys = {name: key for name, key in keys.items() if key in stored or not name.startswith(in_towers)}
        tensors = {name: torch.empty_like(block[name], device="cpu") for name in keys}
        with warnings.catch_warnings(action="ignore"):  # torch warns that there is no process group.
            dcp.load({keys[name]: tensor for name, tensor in tensors.items()}, checkpoint_id=shards, no_dist=True)
        yield tensors.items()


if __name__ == "__main__":
    run(main)
