"""LoRA on the weight of a router, which peft's `all-linear` includes although it is no linear
layer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workers.experts.adapter import SIDES
from workers.runtime.rounding import round_without_bias


class RouterAdapter:
    """The adapter of peft's `ParamWrapper` around a router.

    It has the interface of `ExpertAdapter`.
    """

    def __init__(self, wrapper_name: str, wrapper: Any, scaling: float) -> None:
        self.module = wrapper.get_base_layer()
        self.wrapper = wrapper
        self.module_name = wrapper_name
        self.target = f"{wrapper_name}.weight"
        self._scaling, self._is_enabled = scaling, True

    @property
    def is_attached(self) -> bool:
        return hasattr(self.module, "lora_A")

    def attach(self, down: Tensor, up: Tensor) -> None:
        for side, matrix in zip(SIDES, (down, up), strict=True):
            setattr(self.module, side, nn.ParameterDict({"weight": nn.Parameter(matrix.detach())}))
        self.module.forward = functools.partial(self._route, self.module.forward)

    def enable(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled

    def matrix(self, side: str) -> Tensor:
        return getattr(self.module, side)["weight"]

    @staticmethod
    def in_peft_layout(side: str, matrix: Tensor) -> Tensor:
        return matrix

    def merge_into(self, tensors: dict[str, Tensor]) -> None:
        """Replace the router's weight and the two matrices by their sum, if `tensors` has them."""
        if (base := tensors.get(self.target)) is not None:
            down, up = (tensors.pop(f"{self.module_name}.{side}.weight") for side in SIDES)
            tensors[self.target] = self._merged(base, down, up).detach()

    def _route(self, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """Run the router on the weight that the engine has, so that both choose the same
        experts."""
        if not self._is_enabled:
            return forward(*args, **options)
        # An attribute of the instance hides the parameter, which FSDP manages, without replacing
        # it.
        vars(self.module)["weight"] = self._merged(self.module.weight, *map(self.matrix, SIDES))
        try:
            return forward(*args, **options)
        finally:
            del vars(self.module)["weight"]

    def _merged(self, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
        """Return the rounded sum, with the gradient of the exact one."""
        down, up = (matrix.to(base.dtype).float() for matrix in (down, up))
        exact = torch.addmm(base.float(), up, down, alpha=self._scaling)
        rounded = round_without_bias(exact.detach(), base.dtype, self.target)
        return rounded + (exact - exact.detach()).to(base.dtype)
