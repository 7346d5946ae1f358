"""Find the fused experts of a mixture-of-experts model, and see which its routers choose."""

import functools
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class ExpertLayer(NamedTuple):
    """The experts of one block, with the router that chooses among them."""

    number: int
    """The block's index among all blocks, including those without experts."""
    experts: Any
    router: nn.Module | None


def fused_experts(part: nn.Module) -> list[Any]:
    """Return the modules whose weights stack all experts.

    They are known by the attributes that transformers' `use_experts_implementation` gives them.
    """
    return [
        module
        for module in part.modules()
        if hasattr(module, "has_gate") and hasattr(module, "is_transposed")
    ]


def expert_layers(network: nn.Module) -> list[ExpertLayer]:
    """Return the layers of fused experts, of which a dense model has none."""
    fused, layers = set(fused_experts(network)), []
    for name, module in network.named_modules():
        if module in fused and (number := re.search(r"\.(\d+)\.", name)):
            parent = network.get_submodule(name.rpartition(".")[0])
            router = getattr(parent, "gate", getattr(parent, "router", None))
            layers.append(ExpertLayer(int(number[1]), module, router))
    return layers


def expert_count(network: nn.Module) -> int:
    """Return the number of experts in a layer, or 0 for a dense model."""
    return max((len(experts.down_proj) for experts in fused_experts(network)), default=0)


def choices_per_token(architecture: Any) -> int:
    """Return the number of experts to which a layer routes a token, or 0 for a dense model."""
    text = architecture.get_text_config()
    return getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None) or 0


class ChoiceRecorder:
    """A recorder of the experts that each token went to in a model's last forward pass."""

    def __init__(self, network: Any) -> None:
        self.expert_count = expert_count(network)
        self.chosen: dict[int, Tensor] = {}
        """The choices by the number of the block, as [tokens, choices]."""
        self._blocks = network.config.get_text_config().num_hidden_layers
        for layer in expert_layers(network):
            layer.experts.register_forward_pre_hook(
                functools.partial(self._record, layer.number), with_kwargs=True
            )

    def stacked(self) -> Tensor:
        """Return the choices as [tokens, blocks, choices].

        As in vLLM, those of a dense block are zeros.
        """
        zeros = torch.zeros_like(next(iter(self.chosen.values())))
        by_block = [self.chosen.get(number, zeros) for number in range(self._blocks)]
        smallest_type = torch.uint8 if self.expert_count <= 2**8 else torch.int16
        return torch.stack(by_block, dim=1).to(smallest_type)

    def _record(
        self, number: int, experts: nn.Module, args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        # The choices are the second argument, which a model may pass by place or by name.
        self.chosen[number] = [*args, *options.values()][1].flatten(0, -2)
