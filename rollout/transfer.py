"""Copy arrays to the device without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return `values` as a tensor on `device`, without blocking.

    It goes through pinned memory: a copy from pageable memory would wait until the GPU has finished
    all queued work.
    """
    tensor = torch.tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
