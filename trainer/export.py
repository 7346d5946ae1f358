"""Write a checkpoint's actor as a Hugging Face folder.

Needs one CPU, no Ray, and memory for one shard of 2 GiB.
"""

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

from config.errors import UserError
from config.log import log
from config.schema import ACTOR_ROLE, PolicyModelConfig
from config.secrets import resolved
from rollout.models.classifier import is_classifier
from rollout.models.files import is_available_offline, model_folder
from rollout.models.meta_model import build_meta_model, read_architecture, stored_tensors
from rollout.models.vision import tower_prefixes
from rollout.tokenizer import Tokenizer
from tandem_internal.paths import MODEL_FOLDER, temporary_path
from trainer.cli import run
from trainer.plugins import import_plugin
from trainer.storage.checkpoint import RECORD, Checkpoint, DamagedCheckpointError
from trainer.storage.resume import fingerprint, newest_checkpoint
from workers.checkpoint.export import write_model
from workers.checkpoint.reader import ShardReader
from workers.checkpoint.shards import DESCRIPTION, DITHERED, MODEL, SHARDS, cause_of, stored_key
from workers.checkpoint.source import in_layout_of, write_description
from workers.models.adapter import Adapter
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.loading import file_weights, plain_tensors, stored_blocks
from workers.models.merged_adapters import record_merged_adapters
from workers.models.quantizer import Quantizer
from workers.roles import AUTO_CLASSES
from workers.runtime.device import DTYPES
from workers.runtime.rounding import round_without_bias

WITHOUT_SOURCE = (
    "Without the model that the run started from, the export has transformers' default tensor "
    "names, and lacks any layers that training does not hold, such as those for multi-token "
    "prediction."
)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.export", description=__doc__)
    parser.add_argument(
        "checkpoint", type=Path, help="a global_step_<N> folder, or a run folder for its latest"
    )
    parser.add_argument("out", type=Path, help="a folder that does not exist yet, or is empty")
    parser.add_argument(
        "--dtype", choices=DTYPES, help="by default fp16 for a run in fp16, and otherwise bf16"
    )
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument(
        "--adapter", action="store_true", help="write a LoRA run's adapter, not the merged model"
    )
    lora.add_argument("--base", help="the model that the run started from, if it has moved since")
    parser.add_argument(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        help="a plugin that registers the model's spec",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's code in the checkpoint"
    )
    options = parser.parse_args(arguments)
    out = options.out.expanduser().absolute()
    checkpoint = _find_checkpoint(options.checkpoint.expanduser().absolute())
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Name a new folder.")
    adapter = checkpoint.folder / ACTOR_ROLE / ADAPTER_FOLDER
    if options.adapter and not adapter.is_dir():
        raise UserError(
            f"{checkpoint.folder} holds no adapter, since all weights were trained. Leave that "
            "flag out."
        )
    if not (checkpoint.holds_weights_of(ACTOR_ROLE) or adapter.is_dir()):
        raise UserError(
            f"{checkpoint.folder} holds no shards. Its model, if it saved one, is in "
            f"{MODEL_FOLDER}."
        )
    _refuse_links_out_of(checkpoint.folder)
    for plugin in options.plugin:
        import_plugin(plugin.expanduser().absolute())
    try:
        if options.adapter:
            shutil.copytree(adapter, temporary_path(out), dirs_exist_ok=True)
            temporary_path(out).rename(out)
        else:
            _export_model(checkpoint, options.base, options.trust_remote_code, options.dtype, out)
    except (OSError, ValueError, UserError, dcp.CheckpointException) as error:
        cause = str(error) if isinstance(error, UserError) else cause_of(error)
        raise UserError(
            f"{checkpoint.folder} cannot be exported to {out}: {cause}",
            *_code_left_out(checkpoint, options),
        ) from None
    what = "adapter, without its base model," if options.adapter else "model"
    print(f"The {what} of step {checkpoint.record.progress.step} is in {out}")


def _export_model(
    checkpoint: Checkpoint, base: str | None, trusts_code: bool, precision: str | None, out: Path
) -> None:
    """Write the actor's full weights to `out`. A LoRA adapter is merged into its base model."""
    actor = checkpoint.folder / ACTOR_ROLE
    model = PolicyModelConfig(base or _model_settings(checkpoint)["path"], trusts_code)
    architecture = read_architecture(actor / DESCRIPTION, model)
    # A checkpoint's config.json has the dtype that the run computed in.
    default = "fp16" if architecture.dtype == torch.float16 else "bf16"
    dtype = DTYPES[precision or default]
    tokenizer = Tokenizer(actor / DESCRIPTION, model)
    auto_class = AUTO_CLASSES["reward" if is_classifier(architecture) else "policy"]
    build = functools.partial(build_meta_model, architecture, dtype, trusts_code, auto_class)
    meta_model, source, updates = build(), None, None
    is_4bit = _model_settings(checkpoint).get("load_in_4bit", False)
    if (actor / ADAPTER_FOLDER).is_dir():
        source = _source(checkpoint, model.path)
        with_adapter = dataclasses.replace(model, lora_adapter_path=str(actor / ADAPTER_FOLDER))
        adapter = Adapter(meta_model, with_adapter)
        updates = adapter.stored_updates()
        quantizer = Quantizer(meta_model, source, torch.device("cpu")) if is_4bit else None
        weights = file_weights(
            meta_model, source, adapter, checkpoint_names=False, quantizer=quantizer
        )
    else:
        reader = ShardReader(actor / SHARDS)
        stored = reader.read_metadata().state_dict_metadata
        blocks = _checkpoint_blocks(meta_model, reader, stored)
        try:
            source = _source(checkpoint, model.path)
        except UserError as error:
            if base or any(MODEL + name not in stored for name in stored_tensors(meta_model)):
                raise
            log.warning("warning: %s\n%s", error, WITHOUT_SOURCE)
            blocks = (
                plain_tensors(meta_model, dict(one), None, checkpoint_names=True) for one in blocks
            )
        weights = itertools.chain.from_iterable(blocks)

    def describe(folder: Path) -> None:
        write_description(model, tokenizer, dtype, folder)
        if source:
            record_merged_adapters(meta_model, source, is_4bit, updates, folder)

    write_model(in_layout_of(source, build(), weights) if source else weights, describe, out)


def _model_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.record.config["actor_rollout_ref"]["model"]


def _code_left_out(checkpoint: Checkpoint, options: argparse.Namespace) -> Iterator[str]:
    """Yield advice on code that the run used.

    A checkpoint may be anyone's, so only flags run it.
    """
    if _model_settings(checkpoint)["trust_remote_code"] and not options.trust_remote_code:
        yield "The run used its model's own code. If you trust that, add --trust-remote-code."
    if (plugins := checkpoint.record.config["trainer"].get("plugins")) and not options.plugin:
        yield (
            f"The run had the plugins {plugins}. If one registers the model's spec, name it with "
            "--plugin."
        )


def _refuse_links_out_of(folder: Path) -> None:
    """Raise if a link would make the export copy a file from elsewhere, such as a private key."""
    # In the hub's cache, every file is a link into one folder of blobs.
    beside_record = (folder / RECORD).resolve().parent
    home = beside_record if beside_record.name == "blobs" else folder.resolve()
    for copied in (folder / ACTOR_ROLE / DESCRIPTION, folder / ACTOR_ROLE / ADAPTER_FOLDER):
        for path in copied.rglob("*"):
            if not path.resolve().is_relative_to(home):
                raise UserError(
                    f"{path} leads out of the checkpoint, to {path.resolve()}. Replace it with a "
                    "copy."
                )


def _source(checkpoint: Checkpoint, path: str) -> Path:
    """Return the folder of the model that the run started from."""
    # A stored name must not send the values of this environment's variables to the hub.
    if resolved(path) != path and not is_available_offline(resolved(path)):
        raise UserError(
            f"The run started from {path}, which is not on this machine. Name it with --base."
        )
    folder = model_folder(resolved(path), "--base")
    if fingerprint(folder) != checkpoint.record.fingerprints[ACTOR_ROLE]:
        raise UserError(
            f"{path} has other weights than the run started from. Name those with --base."
        )
    return folder


def _find_checkpoint(path: Path) -> Checkpoint:
    path = path.parent if path.name == ACTOR_ROLE else path
    try:
        return newest_checkpoint(path, [ACTOR_ROLE]) or Checkpoint.open(path, [ACTOR_ROLE])
    except DamagedCheckpointError as error:
        raise UserError(
            f"{error}. Name a complete global_step_<N> folder, or a run folder."
        ) from None


def _checkpoint_blocks(
    meta_model: Any, reader: ShardReader, stored: Container[str]
) -> Iterator[Iterable[tuple[str, torch.Tensor]]]:
    """Yield the checkpoint's tensors one block at a time.

    It may lack the towers of a multimodal model.
    """
    in_towers, dtype = tower_prefixes(meta_model), meta_model.dtype
    # Rounding to the nearest would lose the small updates of weights that are not dithered.
    needs_dithering = dtype in DITHERED and DITHERED[dtype] + MODEL not in stored
    for block in stored_blocks(meta_model):
        keys = {
            name: key
            for name in block
            if (key := stored_key(MODEL + name, stored)) in stored or not name.startswith(in_towers)
        }
        inexact = [name for name in keys if block[name].dtype == dtype and needs_dithering]
        dtypes = {name: block[name].dtype for name in keys} | dict.fromkeys(inexact, torch.float32)
        tensors = {
            name: torch.empty_like(block[name], dtype=dtypes[name], device="cpu") for name in keys
        }
        # torch warns that there is no process group.
        with warnings.catch_warnings(action="ignore"):
            dcp.load(
                {keys[name]: tensor for name, tensor in tensors.items()},
                storage_reader=reader,
                no_dist=True,
            )
        for name in inexact:
            tensors[name] = round_without_bias(tensors[name], dtype, name)
        yield tensors.items()


if __name__ == "__main__":
    run(main)
