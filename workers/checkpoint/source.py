"""Make an export look like the starting model, so that whatever loaded that one loads it."""

import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import (
    revert_weight_conversion,
)

from config.schema import PolicyModelConfig
from rollout.models.classifier import HEAD, classifier_settings, is_classifier, padding_id
from rollout.models.files import description_files
from rollout.models.meta_model import read_architecture, stored_tensors
from rollout.models.specs import Weights
from rollout.tokenizer import Tokenizer
from workers.models.loading import block_number
from workers.models.weight_files import LoaderRules, WeightFiles


def write_description(
    model: PolicyModelConfig, tokenizer: Tokenizer, dtype: torch.dtype, target: Path
) -> None:
    """Copy all but the weights from the tokenizer's folder, with only the run's changes.

    transformers would rewrite these files in a form that its earlier versions misread.
    """
    target.mkdir(parents=True, exist_ok=True)
    for file in description_files(tokenizer.folder):
        shutil.copyfile(file, target / file.name)
    _write_config(model, tokenizer.folder, dtype, target)
    if {*tokenizer.stop_ids} != {*tokenizer.listed_stop_ids}:
        _update(target / "generation_config.json", eos_token_id=tokenizer.stop_ids)
    if template := model.custom_chat_template:
        (target / "chat_template.jinja").write_text(template, encoding="utf-8")
        for file in (target / "tokenizer_config.json", target / "chat_template.json"):
            if file.is_file():
                _update(file, chat_template=template)


def describe_as_classifier(architecture: Any, tokenizer: Tokenizer, target: Path) -> None:
    """Make a description that of a reward model, which transformers can score in padded batches."""
    padding = padding_id(tokenizer.backend)
    values: dict[str, Any] = {"pad_token_id": padding}
    if text := json.loads((target / "config.json").read_bytes()).get("text_config"):
        values["text_config"] = text | values
    if not is_classifier(architecture):
        values |= classifier_settings(architecture)
    _update(target / "config.json", **values)
    if tokenizer.backend.pad_token is None:
        _update(target / "tokenizer_config.json", pad_token=tokenizer.backend.eos_token)


def _write_config(model: PolicyModelConfig, source: Path, dtype: torch.dtype, target: Path) -> None:
    stored = json.loads((source / "config.json").read_bytes())
    config = _overridden(stored, model.override_config, str(dtype).removeprefix("torch."))
    if config != stored:
        (target / "config.json").write_text(json.dumps(config, indent=2))
    if not model.override_config:
        return
    trained = read_architecture(source, model)
    written = read_architecture(target, replace(model, override_config={}))
    trained.dtype = dtype
    # An override may use a newer name for something that the file holds under an older one, which
    # would win.
    names = model.override_config
    if any(getattr(written, name, None) != getattr(trained, name) for name in names):
        trained.save_pretrained(target)


def _overridden(config: dict[str, Any], overrides: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Return the content of a config.json with the overrides, the new dtype and no quantization."""
    dtypes = {name: dtype for name in ("torch_dtype", "dtype") if config.get(name)}
    changed = config | overrides | dtypes
    changed.pop("quantization_config", None)
    return changed | {
        name: _overridden(config.get(name) or {}, overrides.get(name, {}), dtype)
        for name, part in changed.items()
        if name.endswith("_config") and isinstance(part, dict)
    }


def _update(file: Path, **values: Any) -> None:
    stored = json.loads(file.read_bytes()) if file.is_file() else {}
    file.write_text(json.dumps(stored | values, indent=2))


def in_layout_of(source: Path, meta_model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Yield live weights as the files in `source` name and arrange them, then their others.

    The others are those that training never held, such as the layers for multi-token prediction.
    """
    with WeightFiles(source) as files:
        renamed, converted = _source_names(files.names, meta_model)
        remaining = dict.fromkeys(files.names)
        for _, block in itertools.groupby(weights, lambda item: block_number(item[0])):
            tensors = dict(block)
            stored = revert_weight_conversion(
                meta_model, {n: t for n, t in tensors.items() if n not in renamed}
            )
            stored |= {
                key: tensor for name, tensor in tensors.items() for key in renamed.get(name, ())
            }
            for key in [*stored, *(key for name in tensors for key in converted.get(name, ()))]:
                remaining.pop(key, None)
            for key, tensor in stored.items():
                # transformers transposes some experts when it loads them, but does not transpose
                # them back.
                shape = files.shape(key) if key in files.names else None
                yield key, tensor if shape in (None, list(tensor.shape)) else tensor.mT
        if hasattr(meta_model, HEAD):  # A classifier has no use for a language model's own layers.
            used = set(itertools.chain(*renamed.values(), *converted.values()))
            remaining = {key: None for key in remaining if key in used}
        for key in remaining:
            tensor = files.lazy(key)[...]
            yield key, tensor.to(meta_model.dtype) if files.is_quantized(key) else tensor


def _source_names(
    keys: Iterable[str], meta_model: Any
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return the files' keys that each live tensor is a copy of, and those that it is made from.

    The meta model also learns which of transformers' conversions these files need, so that it
    reverts only those.
    """
    rules = LoaderRules(meta_model)
    first_names = {id(tensor): name for name, tensor in stored_tensors(meta_model).items()}
    renamed: dict[str, list[str]] = defaultdict(list)
    converted: dict[str, list[str]] = defaultdict(list)
    for key in keys:
        name, converter = rules.rename(key)
        if name not in rules.state:
            name, converter = key, None
        if name in rules.state:  # The files may hold a tied tensor under both of its names.
            (converted if converter else renamed)[first_names[id(rules.state[name])]].append(key)
    meta_model._weight_conversions = [entry for entry in rules.mapping if entry.was_used()]
    return dict(renamed), dict(converted)
