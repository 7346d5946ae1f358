"""Write a model in Hugging Face's format, a shard at a time."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from tandem_internal.paths import temporary_path
from workers.weight_link import Weights, buckets

SHARD_BYTES = 2**31


def write_model(weights: Weights, describe: Callable[[Path], None], target: Path) -> None:
    """Write a model's folder atomically: `target` appears only once it is complete.

    `describe` adds everything but the weights to the folder that it is given. A failed write
    raises OSError.
    """
    partial = temporary_path(target)
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        _write_weights(weights, partial)
        describe(partial)
        partial.rename(target)
    except SafetensorError as error:
        raise OSError(str(error)) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write_weights(weights: Weights, folder: Path) -> None:
    # safetensors refuses views that share their memory, as split experts do.
    copies = ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in weights)
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(buckets(copies, SHARD_BYTES), start=1):
        file = f"model-{number:05d}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(set(weight_map.values())) == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
