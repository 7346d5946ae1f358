"""The learner of one hosted adapter, which has a gradient and an optimizer of its own."""

import torch
import torch.distributed as dist

from config.schema import OptimConfig
from workers.models.hosted_adapter import HostedAdapter
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import Learner
from workers.optim.loss_scale import LossScale
from workers.optim.optimizer import Optimizer
from workers.runtime.offload import HOST


class AdapterLearner(Learner):
    """A learner that changes only its adapter. The caller applies that to the base model."""

    def __init__(self, base: ShardedModel, adapter: HostedAdapter) -> None:
        optimizer = Optimizer(adapter, OptimConfig(), max_norm=torch.inf)
        loss_scale = LossScale() if base.device.dtype == torch.float16 else None
        super().__init__(base, optimizer, loss_scale=loss_scale)
        self.adapter = adapter
        self._place = HOST

    def move_to(self, device: torch.device) -> None:
        """Move the adapter, its gradient and its optimizer state."""
        if device == self._place:
            return
        self._place = device
        self.adapter.to(device)
        for state in self.optimizer.adamw.state.values():
            state |= {name: tensor.to(device) for name, tensor in state.items()}

    def non_finite_weight(self) -> str | None:
        return self.adapter.non_finite_weight()

    def _finish_gradients(self) -> None:
        """Average the gradient over the ranks, as FSDP does that of a sharded model."""
        if (ranks := dist.get_world_size()) == 1:
            return
        matrices = list(self.adapter.parameters())
        own = [torch.zeros_like(one) if one.grad is None else one.grad for one in matrices]
        total = torch.cat([gradient.flatten() for gradient in own])
        dist.all_reduce(total)
        parts = total.div_(ranks).split([matrix.numel() for matrix in matrices])
        for matrix, gradient, part in zip(matrices, own, parts, strict=True):
            matrix.grad = gradient.copy_(part.view_as(matrix))
