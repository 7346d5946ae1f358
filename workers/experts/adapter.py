"""LoRA on one stacked matrix of fused experts, as peft's `target_parameters` defines it.

peft's own layer would add the adapter to the weights in every forward pass, and compute a gradient
as large as those. So peft gives the shapes, the scaling, the initial values and the file, and
`run_experts` applies the two matrices.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from workers.experts.grouped import run_experts
from workers.runtime.rounding import round_without_bias

SIDES = ("lora_A", "lora_B")


class ExpertAdapter:
    """The adapter of peft's `ParamWrapper`.

    In the model, its matrices are stacked by expert, as the weights are.
    """

    def __init__(self, wrapper_name: str, wrapper: Any, scaling: float) -> None:
        self.module, self.wrapper = wrapper.get_base_layer(), wrapper
        self.module_name = wrapper_name.replace(".base_layer", "")
        self._name, self._scaling = wrapper.parameter_name, scaling
        self.target = f"{self.module_name}.{self._name}"

    @property
    def is_attached(self) -> bool:
        return self._name in getattr(self.module, "lora_A", ())

    def attach(self, down: Tensor, up: Tensor) -> None:
        """Give the experts these matrices, which are in peft's layout."""
        experts, count = self.module, self.wrapper.num_experts
        if not hasattr(experts, "lora_scaling"):
            experts.lora_A = nn.ParameterDict()
            experts.lora_B = nn.ParameterDict()
            experts.lora_scaling = {}
            experts.forward = functools.partial(run_experts, experts)
        experts.lora_A[self._name] = nn.Parameter(down.detach().unflatten(0, (count, -1)))
        experts.lora_B[self._name] = nn.Parameter(
            up.detach().unflatten(1, (-1, count)).permute(2, 0, 1).contiguous()
        )
        self.enable(True)

    def enable(self, is_enabled: bool) -> None:
        self.module.lora_scaling[self._name] = self._scaling if is_enabled else 0

    def matrix(self, side: str) -> Tensor:
        return getattr(self.module, side)[self._name]

    @staticmethod
    def in_peft_layout(side: str, matrix: Tensor) -> Tensor:
        return (
            matrix.flatten(0, 1)
            if side == "lora_A"
            else matrix.permute(1, 2, 0).flatten(1).contiguous()
        )

    def merge_into(self, tensors: dict[str, Tensor]) -> None:
        """Replace the experts' weight and the two matrices by their sum, if `tensors` has them."""
        name = self.target
        if (base := tensors.get(name)) is None:
            return
        down, up = (
            tensors.pop(f"{self.module_name}.{side}.{self._name}").to(base.dtype) for side in SIDES
        )
        left, right = (down.mT, up.mT) if self.module.is_transposed else (up, down)
        tensors[name] = merged = torch.empty_like(base)
        # All experts of a layer together would take gigabytes in fp32.
        for number, weight in enumerate(base):
            exact = torch.addmm(
                weight.float(), left[number].float(), right[number].float(), alpha=self._scaling
            )
            merged[number] = round_without_bias(exact, base.dtype, f"{name}.{number}")
