"""Decide at start-up whether a model may be packed, and check that the chunked head suits it."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.modeling_layers import GenericForSequenceClassification

from config.errors import UserError
from config.schema import ACTOR
from rollout.batch import Batch
from rollout.models.experts import fused_experts
from rollout.models.specs import spec_of
from rollout.models.vision import towers
from workers.attention.delta_net import delta_nets
from workers.attention.kernels import CannotPackError, Kernel
from workers.batching.packing import pack
from workers.models.token_model import Outputs, PolicyModel, TokenModel

# The tolerance is relative to the norm of the hidden states. bf16 differs by about 1% from one
# kernel to the next. fp16 differs by less, but by as much if a token goes to another expert.
TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1, torch.float16: 0.1}
# Packing sorts contexts by their tokens, and this row must come after its neighbours to see a leak
# from them.
ROW = ([41, 42, 43], [44, 45, 46, 47])
NEIGHBOURS = [([21, 22], [23, 24, 25]), ([31, 32], [33, 34, 35])]


@torch.no_grad()
def overflows(model: TokenModel, device: torch.device) -> bool:
    """Return whether an output for a short row is not finite on some rank."""
    return not are_finite([model(pack(Batch.of_rows([ROW]), device))], device)


def are_finite(outputs: list[Outputs], device: torch.device) -> bool:
    """Return whether these outputs, and those of all other ranks, are finite."""
    faults = sum((~output.isfinite()).sum() for own in outputs for output in own.values())
    faults = torch.as_tensor(faults, device=device)
    dist.all_reduce(faults)
    return not faults


@torch.no_grad()
def enable_packing(model: TokenModel, kernel: Kernel, device: torch.device) -> str | None:
    """Switch packed attention on, or return why this model must run one row at a time."""
    if reason := next(obstacles_to_packing(model.network), None):
        return reason

    def hidden_states(*rows: tuple[list[int], list[int]]) -> Tensor:
        return model.hidden_states(pack(Batch.of_rows(rows), device))[-len(ROW[1]) :]

    alone = hidden_states(ROW)
    model.use_kernel(kernel)
    try:
        first, second = (
            hidden_states(neighbour, (ROW[0], neighbour[1]), ROW) for neighbour in NEIGHBOURS
        )
        if _distance(first, second) > TOLERANCE[alone.dtype] / 10:
            reason = "a packed row changed when its neighbour did"
        elif _distance(first, alone) > TOLERANCE[alone.dtype]:
            reason = "a packed row differs from the same row run alone"
    except CannotPackError as error:
        reason = str(error)
    if reason:
        model.use_kernel(None)
    return reason


@torch.no_grad()
def check_head(model: PolicyModel, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the chunked head gives the log-probs of the model's own."""
    packed = pack(Batch.of_rows([ROW]), device)
    if _distance(model(packed)["log_probs"], model.stock_log_probs(packed)) > TOLERANCE[dtype] / 4:
        raise UserError(
            f"{type(model.network).__name__} changes its logits in a way that Tandem's head does "
            "not repeat, so its log-probs would be wrong. Choose another model, or add its rule to "
            "LogitTransform."
        )


@torch.no_grad()
def check_replay(model: TokenModel, device: torch.device) -> None:
    """Raise unless every router takes the choices that it is given."""
    assert model.routing, "the doctor refuses replay on a dense model"
    packed = pack(Batch.of_rows([ROW]), device)
    model.hidden_states(packed)
    others = (model.routing.stacked().long() + 1) % model.routing.expert_count
    model.hidden_states(replace(packed, routed_experts=others))
    chosen = model.routing.chosen.items()
    if not all(torch.equal(indices.long(), others[:, number]) for number, indices in chosen):
        raise UserError(
            f"The routers of {type(model.network).__name__} choose their experts in a way that "
            f"Tandem cannot replay. Set {ACTOR}.router_replay.mode=disabled."
        )


@torch.no_grad()
def uses_every_layer(model: TokenModel, device: torch.device) -> bool:
    """Return whether every layer runs on any text, frozen towers aside.

    An expert that no token chose does not.
    """
    network = model.network
    # The weights of the head and of the convolutions are used without calling their layers.
    exempt = {network.get_output_embeddings(), getattr(network, "score", None)}
    exempt.update(layer.conv1d for layer in delta_nets(network))
    # So are their adapters.
    exempt.update(part for experts in fused_experts(network) for part in experts.children())
    if not any(parameter.requires_grad for parameter in towers(network).parameters()):
        exempt.update(towers(network).modules())
    idle = {layer for layer in network.modules() if list(layer.parameters(recurse=False))} - exempt
    with ExitStack() as hooks:
        for layer in idle:
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda called, _: idle.discard(called))
            )
        model(pack(Batch.of_rows([([1], [1])]), device))
    return not idle


def _distance(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative distance on any rank.

    Ranks that decided differently would wait for each other.
    """
    error = (actual.float() - expected.float()).norm()
    distance = (error / expected.float().norm()).nan_to_num(torch.inf)
    if dist.is_initialized():
        dist.all_reduce(distance, dist.ReduceOp.MAX)
    return float(distance)


def obstacles_to_packing(network: Any) -> Iterator[str]:
    """Yield the reasons against packing that a short probe could miss.

    They show only with long rows or large activations.
    """
    text = network.config.get_text_config()
    is_classifier = type(network).__name__.endswith("ForSequenceClassification")
    if is_classifier and not isinstance(network, GenericForSequenceClassification):
        yield "it pools its tokens in a way of its own"
    if reason := spec_of(network.config).unpackable_because:
        yield reason
    packable = {
        "full_attention",
        "sliding_attention",
        *(["linear_attention"] if delta_nets(network) else []),
    }
    for kind in set(getattr(text, "layer_types", None) or ()) - packable:
        yield f"it has {kind} layers"
    if getattr(text, "attn_logit_softcapping", None):
        yield "it soft-caps its attention"
    if getattr(text, "attn_temperature_tuning", None):
        yield "its attention depends on a token's index in the packed sequence"
    rope = getattr(text, "rope_parameters", None) or {}
    for parameters in (one for one in (rope, *rope.values()) if isinstance(one, dict)):
        has_two_scales = parameters.get("short_factor") != parameters.get("long_factor")
        if has_two_scales or parameters.get("rope_type") == "dynamic":
            yield "its rotary positions depend on the longest row"
    # These can, but do not declare it.
    if not (network._supports_attention_backend or delta_nets(network)):
        yield "its attention cannot be replaced"
