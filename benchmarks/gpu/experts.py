"""One layer of experts through Tandem's exchange and grouped products, beside transformers'."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.gpu import machine
from benchmarks.gpu.update import SMALLEST_TOLERANCE, relative_distance
from benchmarks.shapes import SHAPES
from workers.experts.parallel import run_on_their_ranks


def check_experts(shape: str, tokens: int) -> dict[str, Any]:
    """Compare with a loop over the experts in fp32.

    In bf16 it may be twice as far off as transformers' products.
    """
    config, device = copy.deepcopy(SHAPES[shape]), machine.device()
    torch.manual_seed(0)
    experts = Qwen3MoeExperts(config).to(device)
    for weight in experts.parameters():
        torch.nn.init.normal_(weight, std=config.hidden_size**-0.5)
    hidden = torch.randn(tokens, config.hidden_size, device=device)
    # No token chooses the last expert.
    scores = torch.rand(tokens, config.num_experts - 1, device=device)
    weights, indices = scores.topk(config.num_experts_per_tok)

    def results(forward: Callable[..., Tensor]) -> dict[str, Tensor]:
        leaves = [
            tensor.to(experts.down_proj.dtype).detach().requires_grad_()
            for tensor in (hidden, weights)
        ]
        output = forward(leaves[0], indices, leaves[1])
        gradients = torch.autograd.grad(
            output.float().square().sum(), [*leaves, *experts.parameters()]
        )
        return {str(number): tensor for number, tensor in enumerate((output.detach(), *gradients))}

    config._experts_implementation = "eager"
    exact = results(experts)
    experts.to(torch.bfloat16 if device == "cuda" else torch.float32)
    config._experts_implementation = "grouped_mm"
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    try:
        sides = {
            "": functools.partial(run_on_their_ranks, experts, dist.group.WORLD),
            "stock_": experts,
        }
        figures: dict[str, Any] = {}
        for side, forward in sides.items():
            found = results(forward)
            figures[f"{side}error"] = max(
                relative_distance(found, {name: exact[name]}) for name in exact
            )
            seconds = machine.median_seconds(functools.partial(results, forward))
            figures[f"{side}tokens_per_second"] = tokens / seconds
    finally:
        dist.destroy_process_group()
    is_right = figures["error"] < max(2 * figures["stock_error"], SMALLEST_TOLERANCE)
    failures = [] if is_right else ["the results differ by more than rounding explains"]
    return figures | {"failures": failures}
