"""AdamW over a rank's shards, with gradient clipping and a learning rate schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from config.schema import OptimConfig
from tandem_internal.session_values import Adam
from workers.runtime.pinned_memory import HostBuffers
from workers.runtime.rounding import local_part, starting_compensation

KAHAN_COMPENSATION = "kahan_comp"
"""The key in the optimizer state of the Kahan compensation, which only bf16 weights have."""


def learning_rate(config: OptimConfig, step: int, total_steps: int) -> float:
    """Return the learning rate of a training step, counted from 1.

    With a warm-up it is 0 in step 1, as in verl.
    """
    done = step - 1
    warmup = (
        config.lr_warmup_steps
        if config.lr_warmup_steps >= 0
        else int(config.lr_warmup_steps_ratio * total_steps)
    )
    if done < warmup:
        return config.lr * done / warmup
    if config.lr_scheduler_type == "constant":
        return config.lr
    cosine = (1 + math.cos(math.pi * (done - warmup) / max(1, total_steps - warmup))) / 2
    return config.lr * (config.min_lr_ratio + (1 - config.min_lr_ratio) * cosine)


class Optimizer:
    """AdamW for the trainable parameters: fused in fp32, and with Kahan summation in bf16."""

    def __init__(
        self,
        model: nn.Module,
        config: OptimConfig,
        max_norm: float,
        stays_in_host_memory: bool = False,
    ) -> None:
        self._stays_in_host_memory = stays_in_host_memory
        self._parameters = [
            parameter for parameter in model.parameters() if parameter.requires_grad
        ]
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._max_norm = max_norm
        self._host_buffers = HostBuffers()
        self._uses_kahan = self._parameters[0].dtype == torch.bfloat16
        options: dict[str, Any] = {
            "betas": tuple(config.betas),
            "weight_decay": config.weight_decay,
            "eps": 1e-8,
        }
        self.adamw: torch.optim.Optimizer
        if self._uses_kahan:
            # Its Kahan summation carries an update's rounding error over to the next.
            from optimi import AdamW

            self.adamw = AdamW(
                self._parameters, config.lr, kahan_sum=True, foreach=False, triton=False, **options
            )
            self.adamw.param_groups[0] |= {
                "setup": True,
                "step": torch.tensor(0, dtype=torch.int32),
            }
        else:
            self.adamw = torch.optim.AdamW(self._parameters, config.lr, fused=True, **options)

    def configure(self, adam: Adam) -> None:
        """Take these settings in place of the config's. Each step is given its learning rate."""
        beta1, beta2 = map(float, adam.betas)
        betas = {"beta1": beta1, "beta2": beta2} if self._uses_kahan else {"betas": (beta1, beta2)}
        self.adamw.param_groups[0] |= {**betas, "eps": adam.eps, "weight_decay": adam.weight_decay}
        self._max_norm = adam.grad_clip

    def reset(self) -> None:
        """Drop the optimizer state, so that the next step is a first one."""
        self.adamw.state.clear()
        if self._uses_kahan:
            self.adamw.param_groups[0]["step"].zero_()

    def step(self, lr: float) -> float:
        """Clip the gradient and update the weights, unless the gradient is not finite.

        Return the gradient's norm before clipping, which is the same on all ranks.
        """
        norm = float(self.clip())
        if math.isfinite(norm):
            for parameter in self._parameters:
                if self._uses_kahan and not self.adamw.state.get(parameter):
                    self.allocate_state(parameter)  # optimi would not dither the compensation.
            self.adamw.param_groups[0]["lr"] = lr
            self.adamw.step()
        self.adamw.zero_grad()
        return norm

    def clip(self) -> Tensor:
        """Clip the gradient in place, and return its norm before clipping."""
        total = self.gradient_norm()
        for group in self._by_mesh():
            nn.utils.clip_grads_with_norm_(group, self._max_norm, total)
        return total

    def gradient_norm(self) -> Tensor:
        """Return the norm of the whole gradient, which is the same on all ranks."""
        for parameter in self._parameters:
            # Momentum and decay must act as they would on a computed zero.
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        norms = [
            nn.utils.get_total_norm([parameter.grad for parameter in group])
            for group in self._by_mesh()
        ]
        return torch.stack(
            [norm.full_tensor() if isinstance(norm, DTensor) else norm for norm in norms]
        ).norm()

    def divide_gradient(self, divisor: float) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        torch._foreach_div_([local_part(one) for one in gradients if one is not None], divisor)

    def drop_gradient(self) -> None:
        self.adamw.zero_grad()

    def _by_mesh(self) -> list[list[Any]]:
        # Under expert parallelism the experts lie on a mesh of their own, and no operation may mix
        # two meshes.
        by_mesh: dict[Any, list[Any]] = {}
        for parameter in self._parameters:
            by_mesh.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
        return list(by_mesh.values())

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the live tensors of a parameter's optimizer state.

        There are none before the first step.
        """
        state = self.adamw.state.get(parameter, {})
        # optimi counts the steps per parameter group, not per parameter.
        if state and self._uses_kahan:
            return state | {"step": self.adamw.param_groups[0]["step"]}
        return state

    def allocate_state(self, parameter: nn.Parameter) -> None:
        """Create a parameter's state, for the first step or for a checkpoint to be loaded into."""
        state = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
        if self._uses_kahan:
            state[KAHAN_COMPENSATION] = starting_compensation(parameter, self._names[parameter])
        else:
            state["step"] = torch.zeros((), device=parameter.device)
        self.adamw.state[parameter] = state

    def move_to(self, device: torch.device) -> None:
        """Move the optimizer state to a device.

        The step counters are not shards, and stay where they are.
        """
        if self._stays_in_host_memory:
            return
        shards: dict[Any, Any] = {
            (index, name): value
            for index, parameter in enumerate(self._parameters)
            for name, value in self.adamw.state.get(parameter, {}).items()
            if isinstance(value, DTensor)
        }
        if device.type == "cpu":
            shards = self._host_buffers.store(shards)
        for (index, name), shard in shards.items():
            self.adamw.state[self._parameters[index]][name] = shard.to(device, non_blocking=True)
