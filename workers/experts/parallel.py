"""Expert parallelism: each rank of a group holds some experts, and the tokens travel to them.

A token goes to a rank once, however many of that rank's experts it has chosen, and one sum comes
back.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.functional import pad

from workers.experts.grouped import CopyRows, SumRows, run_experts
from workers.runtime.all_to_all import AllToAll


def shard_experts(experts: Any, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """Keep this rank's experts of a layer, and shard them among the ranks that hold the same."""
    group_mesh, shards = mesh["expert"], mesh["shard"].size()
    for module in experts.modules():
        for name, parameter in module.named_parameters(recurse=False):
            own = parameter.detach().chunk(group_mesh.size())[group_mesh.get_local_rank()]
            split = DTensor.from_local(own, group_mesh, [Shard(0)])
            module.register_parameter(name, nn.Parameter(split, parameter.requires_grad))

    def placement(parameter: Any) -> Shard:
        """Split each expert's rows where splitting the experts would leave ranks with nothing."""
        experts_here, rows = parameter.to_local().shape[:2]
        return Shard(1 if experts_here % shards and not rows % shards else 0)

    fsdp_mesh = mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]
    options = options | {"mesh": fsdp_mesh, "shard_placement_fn": placement}
    fully_shard(experts, **options)
    experts.forward = functools.partial(run_on_their_ranks, experts, group_mesh.get_group())


def run_on_their_ranks(
    experts: Any, group: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Do what the experts' own forward pass does, when each rank holds a part of them."""
    ranks, tokens = dist.get_world_size(group), len(hidden_states)
    held = len(experts.down_proj) // ranks
    owners = (top_k_index // held).T
    choices_by_rank = owners.new_zeros(ranks, tokens)
    choices_by_rank.scatter_add_(0, owners, torch.ones_like(owners))
    sent, received, choices = agree_on_traffic(choices_by_rank, group)
    stays_away = (choices_by_rank == 0).flatten().to(torch.uint8)
    travelling = stays_away.argsort(stable=True)[: sum(sent)] % tokens
    # Indices travel beside the weights, which saves a collective. fp32 holds them exactly.
    routes = torch.cat([top_k_weights.float(), top_k_index.float()], dim=1)
    rows, routes = (
        AllToAll.apply(CopyRows.apply(per_token, travelling), sent, received, group)
        for per_token in (hidden_states, routes)
    )
    # Every rank needs the same backward pass. A row of weight 0 for its first expert gives it that.
    if not choices:
        rows, routes = pad(rows, (0, 0, 0, 1)), pad(routes, (0, 0, 0, 1))
    weights, indices = routes.chunk(2, dim=1)
    indices = indices.long() - (held * dist.get_rank(group) if choices else 0)
    sums = run_experts(experts, rows, indices, weights.to(top_k_weights.dtype), max(choices, 1))
    return SumRows.apply(
        AllToAll.apply(sums[: sum(received)], received, sent, group), travelling, tokens
    )


def agree_on_traffic(choices_by_rank: Tensor, group: Any) -> tuple[list[int], list[int], int]:
    """Exchange the sizes, given how many experts each token has on each rank.

    Return the tokens for each rank, those from each rank, and how often the latter have chosen one
    of this rank's experts. This waits for the device.
    """
    outgoing = torch.stack([(choices_by_rank > 0).sum(1), choices_by_rank.sum(1)], dim=1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    sent, _, received, choices = torch.cat([outgoing, incoming], dim=1).T.tolist()
    return sent, received, sum(choices)
