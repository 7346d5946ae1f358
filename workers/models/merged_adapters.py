"""Keep, beside the export of a QLoRA run, the adapters that were merged into it.

Such a model's weights are NF4 values plus a small update. Quantizing them again would round them
back to those values, and so undo the training. A later run in 4 bits therefore subtracts the
update, quantizes the rest, and keeps the update as a frozen low-rank term.

A key in config.json marks these models. It is passed on to whatever is trained from them.
"""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from config.errors import UserError, first_line
from rollout.models.files import BITSANDBYTES, NF4_MARK, quantization_of

# vLLM would take a file at the top of the folder for a part of the model.
FILE = Path("qlora", "merged_adapters.safetensors")
UNREADABLE = (OSError, SafetensorError, KeyError)
Updates = dict[str, tuple[Tensor, Tensor]]
"""For each layer, the matrices down and up, whose product was added to its weight."""


def layer_key(network: Any, name: str) -> str:
    """Return a layer's name as it is in a policy, a critic and a reward model alike."""
    return name.removeprefix(f"{network.base_model_prefix}.").removeprefix("language_model.")


def descends_from_nf4(folder: Path) -> bool:
    """Return whether a model is stored in NF4, or was trained from such weights."""
    return _is_marked(folder) or quantization_of(folder).get("quant_method") == BITSANDBYTES


def read_merged_adapters(folder: Path, network: Any) -> Updates:
    """Return what was added to the NF4 weights of the model in `folder`, if it has such."""
    if not _is_marked(folder):
        return {}
    try:
        updates = _read(folder)
    except UNREADABLE as error:
        cause = first_line(error) if (folder / FILE).exists() else "it is missing"
        raise UserError(
            f"{folder} was trained from 4-bit weights, and quantizing it again would undo that "
            f"training without its {FILE} ({cause}). Name a complete copy of the export, or set "
            "load_in_4bit=false. Full fine-tuning writes no such file: to quantize its result "
            f"regardless, remove {NF4_MARK} from config.json."
        ) from None
    layers = {layer_key(network, name) for name, _ in network.named_modules()}
    if updates and layers.isdisjoint(updates):
        raise UserError(
            f"{folder / FILE} names no layer of {type(network).__name__}. Set load_in_4bit=false."
        )
    return updates


def record_merged_adapters(
    network: Any, source: Path, is_4bit: bool, updates: Updates | None, target: Path
) -> None:
    """Mark an export that descends from NF4 weights, and store all updates since then.

    `source` has the model that the run started from. `updates` is None after full fine-tuning.
    """
    if not (is_4bit or descends_from_nf4(source)):
        return
    config = target / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {NF4_MARK: True}, indent=2))
    if updates is None:
        return
    try:
        earlier = _read(source) if _is_marked(source) else {}
    except UNREADABLE:  # The export is whole without the file, and a run that needs it says so.
        return
    stages = earlier, {layer_key(network, name): factors for name, factors in updates.items()}
    tensors: dict[str, Tensor] = {}
    for key in {key for stage in stages for key in stage}:
        downs, ups = zip(*(stage[key] for stage in stages if key in stage), strict=True)
        tensors |= {f"{key}.down": torch.cat(downs), f"{key}.up": torch.cat(ups, dim=1)}
    (target / FILE).parent.mkdir()
    save_file(tensors, target / FILE)


def _is_marked(folder: Path) -> bool:
    return bool(json.loads((folder / "config.json").read_bytes()).get(NF4_MARK))


def _read(folder: Path) -> Updates:
    tensors = load_file(folder / FILE)
    keys = {name.rpartition(".")[0] for name in tensors}
    return {key: (tensors[f"{key}.down"], tensors[f"{key}.up"]) for key in keys}
