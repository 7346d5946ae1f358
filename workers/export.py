"""Write a model in Hugging Face's format, a shard at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from rollout.tokenizer import Tokenizer

SHARD_BYTES = 2**31


def write_model(
    weights: Iterable[tuple[str, Tensor]], architecture: Any, tokenizer: Tokenizer, source: Path, target: Path
) -> None:
    """`target` appears only once it is whole. `source` is the starting model's folder."""
    partial = target.with_name(f".{target.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(_shards(weights), start=1):
        save_file(shard, partial / (file := f"model-{number:05d}.safetensors"), metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(set(weight_map.values())) == 1:
        (partial / file).rename(partial / "model.safetensors")
    else:
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (partial / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    architecture.save_pretrained(partial)
    tokenizer.backend.save_pretrained(partial)
    for companion in (*source.glob("generation_config.json"), *source.glob("*.py")):
        shutil.copyfile(companion, partial / companion.name)
    partial.rename(target)


def _shards(weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # A copy, since safetensors refuses views that share their memory, as split experts do.
        shard[name] = tensor.to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    yield shard
