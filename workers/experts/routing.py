"""Count the load of a model's experts, and make its routers repeat earlier choices.

Every family's router picks its experts with `topk`. A replay changes only the indices which that
call returns, so the weights are still the router's own, and it still gets its gradient.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollout.models.experts import ChoiceRecorder, expert_layers


@dataclass(frozen=True)
class RoutingCounts:
    """Counts of the choices of experts, which add up over micro-batches and ranks."""

    load: Any = 0
    """How many tokens each expert has had, as [layers, experts]."""
    replayed: Any = 0
    differing: Any = 0
    """The replayed choices that the router would not have made."""

    def __add__(self, other: "RoutingCounts") -> "RoutingCounts":
        return RoutingCounts(
            self.load + other.load, self.replayed + other.replayed, self.differing + other.differing
        )

    def on_host(self) -> "RoutingCounts":
        return RoutingCounts(
            torch.as_tensor(self.load).cpu().numpy(), int(self.replayed), int(self.differing)
        )


class Routing(ChoiceRecorder):
    """The routers of one model."""

    def __init__(self, network: Any, replays: bool) -> None:
        super().__init__(network)
        self._earlier: Tensor | None = None
        self._replays: dict[int, _Replay] = {}
        if replays:
            for number, _, router in expert_layers(network):
                if router is not None:
                    router.forward = functools.partial(self._route, number, router.forward)

    def begin_micro_batch(self, earlier: Tensor | None) -> None:
        """Set the choices to repeat, as [tokens, blocks, choices].

        They stay for the backward pass to recompute.
        """
        self._earlier, self._replays = earlier, {}

    def counts(self) -> RoutingCounts:
        """Return the counts of the last forward pass, without waiting for the device."""
        chosen = torch.stack([indices.flatten() for indices in self.chosen.values()]).long()
        load = chosen.new_zeros(len(chosen), self.expert_count)
        load.scatter_add_(1, chosen, torch.ones_like(chosen))
        return sum((replay.counts for replay in self._replays.values()), RoutingCounts(load))

    def _route(self, number: int, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._earlier is None:
            return forward(*args, **options)
        self._replays[number] = replay = _Replay(self._earlier[:, number].long(), self.expert_count)
        with replay:
            return forward(*args, **options)


class _Replay(TorchFunctionMode):
    """A context in which a `topk` over all experts picks the earlier choices.

    A token with only zeros has none.
    """

    def __init__(self, earlier: Tensor, expert_count: int) -> None:
        super().__init__()
        self.counts = RoutingCounts()
        self._earlier, self._expert_count = earlier, expert_count

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        # GLM and DeepSeek first choose among groups of experts, with other sizes.
        is_topk = function in (torch.topk, Tensor.topk)
        is_over_experts = is_topk and args[0].shape[-1] == self._expert_count
        if not (is_over_experts and result.indices.shape == self._earlier.shape):
            return result
        is_known = self._earlier.any(dim=1, keepdim=True)
        indices = self._earlier.where(is_known, result.indices)
        differing = (indices[:, :, None] != result.indices[:, None]).all(dim=2).sum()
        self.counts = RoutingCounts(0, is_known.sum() * self._earlier.shape[1], differing)
        return torch.return_types.topk((args[0].gather(1, indices), indices))
