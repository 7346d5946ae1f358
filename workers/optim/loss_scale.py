"""The factor on a model's loss that keeps its gradient within the narrow range of fp16.

It follows the rule of torch's `GradScaler`, with verl's interval. That class skips the step after
an overflow and has no smallest scale, whereas the learner computes the gradient again.
"""

import torch
from torch import Tensor

# Scales are powers of two, so that scaling and unscaling round nothing.
FIRST_SCALE, SMALLEST_SCALE = 2.0**16, 1.0
# A gradient of zero never overflows, so without a limit the scale could grow to infinity.
LARGEST_SCALE = 2.0**24
GROWTH_INTERVAL = 400


class LossScale:
    """A scale that halves at each overflow, and doubles after many optimizer steps without one."""

    def __init__(self) -> None:
        # These are tensors in host memory, so that a checkpoint can be loaded into them.
        self._scale = torch.tensor(FIRST_SCALE, device="cpu")
        self._steps_since_change = torch.tensor(0, device="cpu")

    @property
    def value(self) -> float:
        return float(self._scale)

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors that a checkpoint holds."""
        return {"scale": self._scale, "steps_since_change": self._steps_since_change}

    def reset(self) -> None:
        self._change_to(FIRST_SCALE)

    def halve(self) -> None:
        self._change_to(self.value / 2)

    def count_step(self) -> None:
        """Count an optimizer step whose gradient was finite."""
        self._steps_since_change += 1
        if self._steps_since_change >= GROWTH_INTERVAL:
            self._change_to(min(2 * self.value, LARGEST_SCALE))

    def _change_to(self, scale: float) -> None:
        self._scale.fill_(scale)
        self._steps_since_change.zero_()
