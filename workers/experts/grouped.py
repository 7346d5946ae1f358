"""Run a layer's fused experts as grouped matrix products.

Unlike transformers' own, these take adapters and shards.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from workers.runtime.rounding import local_part

# A grouped product needs rows that are multiples of 16 bytes.
ALIGNMENT = 8


def run_experts(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    choices: int | None = None,
) -> Tensor:
    """Return each token's weighted sum of the outputs of its experts that this rank holds.

    `top_k_index` counts from this rank's first expert. If some lie on other ranks, `choices` says
    how many do not.
    """
    held = len(local_part(experts.down_proj))
    indices = top_k_index.where((top_k_index >= 0) & (top_k_index < held), held).flatten()
    order = indices.argsort(stable=True)[:choices]
    expert_of_row, token_of_row = indices[order], order // top_k_index.shape[1]
    ends = torch.searchsorted(
        expert_of_row, torch.arange(1, held + 1, device=indices.device), out_int32=True
    )

    def project(inputs: Tensor, name: str) -> Tensor:
        weight = local_part(getattr(experts, name))
        outputs = grouped_mm(inputs, weight if experts.is_transposed else weight.mT, offs=ends)
        if scaling := getattr(experts, "lora_scaling", {}).get(name):
            down, up = local_part(experts.lora_A[name]), local_part(experts.lora_B[name])
            padding = -down.shape[1] % ALIGNMENT
            reduced = grouped_mm(inputs, pad(down, (0, 0, 0, padding)).mT, offs=ends)
            outputs = outputs + grouped_mm(scaling * reduced, pad(up, (0, padding)).mT, offs=ends)
        if experts.has_bias:
            outputs = outputs + CopyRows.apply(
                local_part(getattr(experts, f"{name}_bias")), expert_of_row
            )
        return outputs

    rows = CopyRows.apply(hidden_states, token_of_row)
    if experts.has_gate:
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj") * top_k_weights.flatten()[order, None]
    return SumRows.apply(rows.to(hidden_states.dtype), token_of_row, len(hidden_states))


class CopyRows(torch.autograd.Function):
    """`rows[index]`, where the gradients of a row's copies are summed in fp32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.count = index, len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return SumRows.apply(grads[0], ctx.index, ctx.count), None


class SumRows(torch.autograd.Function):
    """`count` rows, each the sum in fp32 of the `rows` whose `index` names it.

    Unlike `index_add` it saves no tensor, so gradient checkpointing need not repeat it, or the
    exchange before it.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, count: int) -> Tensor:
        ctx.index = index
        sums = rows.new_zeros(count, rows.shape[1], dtype=torch.float32)
        return sums.index_add_(0, index, rows.float()).to(rows.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return grads[0].index_select(0, ctx.index), None, None
