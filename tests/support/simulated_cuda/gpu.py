"""The state of the simulated device. A mark on a tensor's storage says where it is."""

import sys
import weakref
from collections import Counter
from pathlib import Path

import torch

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
ROOT = str(Path(__file__).parents[3])
PLAIN = (torch.Tensor, torch.nn.Parameter)
CONTEXT_BYTES = 2**20


def storage_of(tensor):
    """None for tensors without memory of their own. A DTensor's is that of its shard."""
    with torch._C.DisableTorchFunction():
        while type(tensor) not in PLAIN:
            if (tensor := getattr(tensor, "_local_tensor", getattr(tensor, "elem", None))) is None:
                return None
        return None if tensor.is_meta else tensor.untyped_storage()


def on_gpu(tensor):
    return hasattr(storage_of(tensor), "gpu_bytes")


def is_pinned(tensor, *_):
    return hasattr(storage_of(tensor), "pinned")


class Gpu:
    def __init__(self, capacity):
        self.capacity = capacity
        self.allocated = self.peak = 0
        self.waits = Counter()
        """How often the host had to wait for the device, by the line of Tandem's that caused it."""
        self.copied = Counter()
        """Bytes, by direction and by the kind of host memory."""
        self.in_library_kernel = False
        """Whether a library's CPU kernel runs in the place of its CUDA one, and must see a CPU."""
        self._unfinished = weakref.WeakSet()

    def allocate(self, storage):
        """Also for a storage that has been resized."""
        if not hasattr(storage, "gpu_bytes"):
            storage.gpu_bytes = size = [0]
            weakref.finalize(storage, self._free, size)
        growth = storage.nbytes() - storage.gpu_bytes[0]
        if growth > self.free:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory. Tried to allocate {growth} bytes; {self.free} are free."
            )
        storage.gpu_bytes[0] += growth
        self.allocated += growth
        self.peak = max(self.peak, self.allocated)

    @property
    def free(self):
        return self.capacity - CONTEXT_BYTES - self.allocated

    def reset_peak(self):
        self.peak = self.allocated

    def wait(self, cause):
        frame = sys._getframe()
        while frame and not _is_tandems(frame.f_code.co_filename):
            frame = frame.f_back
        place = (
            f"{Path(frame.f_code.co_filename).relative_to(ROOT)}:{frame.f_lineno}"
            if frame
            else "elsewhere"
        )
        self.waits[f"{place} {cause}"] += 1
        self._unfinished.clear()

    def copy(self, host, to_gpu, non_blocking):
        """Only a copy with pinned memory can run while the host goes on."""
        direction = "to the GPU" if to_gpu else "to the host"
        self.copied[direction, "pinned" if is_pinned(host) else "pageable"] += (
            host.numel() * host.element_size()
        )
        if not (non_blocking and is_pinned(host)):
            self.wait(f"copy {direction}")
        elif not to_gpu:
            self._unfinished.add(storage_of(host))

    def require_finished(self, host):
        if self._unfinished and storage_of(host) in self._unfinished:
            raise RuntimeError(
                "The host read a tensor before its non-blocking copy from the GPU had finished."
            )

    def _free(self, size):
        self.allocated -= size[0]


def _is_tandems(file):
    return file.startswith(ROOT) and not file.startswith(
        (f"{ROOT}/.venv", str(Path(__file__).parent))
    )
