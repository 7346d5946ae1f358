"""Load a meta model's weights and shard them block by block, so no rank holds the full model."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FSDPModule,
    MixedPrecisionPolicy,
    fully_shard,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig

from config.errors import UserError
from rollout.models.experts import fused_experts
from rollout.models.meta_model import stored_tensors
from rollout.models.specs import spec_of
from rollout.models.vision import towers, vision_tower
from workers.experts.parallel import shard_experts
from workers.models.adapter import Adapter
from workers.models.nf4 import dequantized
from workers.models.quantizer import Quantizer
from workers.models.token_model import TokenModel
from workers.models.weight_files import WeightFiles
from workers.roles import Role
from workers.runtime.device import Device


def block_number(name: str) -> int:
    """Return the index of the block that a tensor's stored or live name belongs to, or -1."""
    match = re.search(r"\.(\d+)\.", name)
    return int(match[1]) if match else -1


def stored_blocks(network: nn.Module) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the tensors that a checkpoint holds, a block at a time.

    A tensor's name in the files, and the layout of experts there, depend on the other tensors of
    its block.
    """
    tensors = stored_tensors(network).items()
    for _, block in itertools.groupby(tensors, lambda item: block_number(item[0])):
        yield dict(block)


def load_sharded(
    model: TokenModel, role: Role, device: Device, adapter: Adapter | None
) -> FSDPModule:
    """Load a role's weights into its meta model, shard it with FSDP2, and return the root."""
    network, fsdp = model.network, role.fsdp
    shard_ranks = fsdp.shard_ranks(dist.get_world_size())
    options: dict[str, Any] = {
        "mesh": device.mesh(shard_ranks),
        "mp_policy": MixedPrecisionPolicy(
            device.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False
        ),
    }
    if fsdp.offload_policy:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.is_gpu)
    in_towers = set(towers(network).modules())
    folder, is_4bit = role.folder(), role.model.load_in_4bit
    quantizer = Quantizer(network, folder, device.torch_device) if is_4bit else None
    for part in loaded_parts(network, folder, adapter, quantizer):
        if part is not network and part not in in_towers:
            parallel_experts = fused_experts(part) if fsdp.expert_ranks > 1 else []
            for experts in parallel_experts:
                shard_experts(experts, device.expert_mesh(shard_ranks, fsdp.expert_ranks), options)
            fully_shard(part, **options)
    # Towers that run are sharded with the root, so that a rank without images need not run them to
    # keep in step.
    if not (role.has_images and spec_of(network.config).images):
        # As units of their own that are never called, they are never gathered.
        for tower in towers(network):
            fully_shard(tower.requires_grad_(False), **options)
    elif role.model.freeze_vision_tower and (encoder := vision_tower(network)):
        encoder.requires_grad_(False)
    if adapter and hasattr(network, "score"):  # Such a head trains beside the adapter.
        network.score.float().requires_grad_()
    root = fully_shard(model, **options)
    # Every rank must reduce the same parameters, whichever of them it has used.
    if options["mesh"].size() > 1:
        root.set_reduce_scatter_unused_params(True)
    return root


def file_weights(
    meta_model: Any,
    folder: Path,
    adapter: Adapter | None,
    checkpoint_names: bool,
    quantizer: Quantizer | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the tensors of the model in `folder` as `plain_tensors` does, a block at a time."""
    dtype = meta_model.dtype
    for part in loaded_parts(meta_model, folder, adapter, quantizer):
        if part is meta_model and hasattr(part, "score"):  # An adapter brings its head in fp32.
            meta_model.score.to(dtype)
        loaded = {
            id(tensor) for tensor in part.state_dict(keep_vars=True).values() if not tensor.is_meta
        }
        tensors = {
            name: tensor.detach()
            for name, tensor in stored_tensors(meta_model).items()
            if id(tensor) in loaded
        }
        yield from plain_tensors(meta_model, tensors, adapter, checkpoint_names)
        part.to("meta")


def loaded_parts(
    network: Any, folder: Path, adapter: Adapter | None, quantizer: Quantizer | None
) -> Iterator[nn.Module]:
    """Yield each block once it is loaded, for the caller to shard or free, and then the network.

    Missing weights raise.
    """

    def finished(part: nn.Module) -> nn.Module:
        if quantizer:
            quantizer.quantize(part)
        return adapter.attach(part) if adapter else part

    unloaded = blocks_of(network)
    # transformers' loader knows each family's renamings and how its experts are stacked.
    options = LoadStateDictConfig(
        dtype=network.dtype, weight_mapping=get_model_conversion_mapping(network)
    )
    missing = {name for name, tensor in network.state_dict().items() if tensor.is_meta}
    with WeightFiles(folder) as files:
        # Embeddings and heads come last, once the blocks have been sharded.
        in_order = sorted(files.names, key=block_number, reverse=True)
        for _, names in itertools.groupby(in_order, block_number):
            tensors = {name: files.lazy(name) for name in names}
            report, _ = convert_and_load_state_dict_in_model(network, tensors, options)
            _refuse_mismatch(report, folder)
            missing &= report.missing_keys
            for block in list(unloaded):
                if not any(parameter.is_meta for parameter in block.parameters()):
                    unloaded.remove(block)
                    yield finished(block)
    network.tie_weights(missing_keys=missing)
    if missing:
        raise UserError(
            f"{folder} lacks {len(missing)} of the weights of {type(network).__name__}, such as "
            f"{min(missing)}. Check that it is a complete language model and that config.json "
            "belongs to it."
        )
    yield finished(network)


def plain_tensors(
    network: Any, block: dict[str, torch.Tensor], adapter: Adapter | None, checkpoint_names: bool
) -> Iterable[tuple[str, torch.Tensor]]:
    """Return a block's unsharded tensors, dequantized and with the adapter merged in.

    With `checkpoint_names`, they have the names and layout of Hugging Face's files, not those of
    the live model.
    """
    block = dequantized(network, block)
    block = adapter.merge(block) if adapter else block
    return (revert_weight_conversion(network, block) if checkpoint_names else block).items()


def blocks_of(network: Any) -> list[nn.Module]:
    """Return the repeated blocks of a transformers model, including those of its towers."""
    block_classes = network._no_split_modules or ()
    return [module for module in network.modules() if type(module).__name__ in block_classes]


def _refuse_mismatch(report: Any, folder: Path) -> None:
    for name, stored, expected in report.mismatched_keys:
        raise UserError(
            f"In {folder}, {name} has the shape {list(stored)}, but the model needs "
            f"{list(expected)}. Check config.json and override_config."
        )
    for name, error in report.conversion_errors.items():
        raise UserError(
            f"In {folder}, {name} cannot be converted: {error.strip().splitlines()[-1]}"
        )


def add_value_head(network: Any) -> None:
    """Add a critic's `score` layer.

    Unless the files hold one, it starts at zero, whatever the number of ranks.
    """
    network.score = nn.Linear(network.config.get_text_config().hidden_size, 1, dtype=network.dtype)
    nn.init.zeros_(network.score.weight)
    nn.init.zeros_(network.score.bias)


def zero_score_head(network: Any) -> None:
    """Start a classifier's `score` layer at zero, as a critic's does, unless the files hold one."""
    for name, parameter in list(network.score.named_parameters()):
        setattr(network.score, name, nn.Parameter(torch.zeros_like(parameter, device="cpu")))
