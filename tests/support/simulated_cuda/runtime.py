"""Put the simulated device in place of `torch.cuda`."""

import gc
import os
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

# Libraries decide things about CUDA when they are imported, and should see this machine as it is.
import bitsandbytes  # noqa: F401
import torch
import torch.distributed as dist

import trainer.run.launch  # noqa: F401
from tests.support.simulated_cuda.gpu import CUDA, Gpu, is_pinned, on_gpu, storage_of
from tests.support.simulated_cuda.modes import Calls, Operators, Request, is_cuda
from workers.runtime import compilation
from workers.runtime.device import MATRIX_SIZES

REAL = torch._C.TensorBase
_for_good = ExitStack()


@contextmanager
def simulated_cuda(gib=80.0, freezes=False, capability=(9, 0)):
    """Give the device's state.

    A worker on a GPU freezes all objects, and thaws them when it stops. Each collection then walks
    all that the tests have imported, for a second. So it does that only with `freezes`.
    """
    gpu = Gpu(int(gib * 2**30))
    operators = Operators(gpu)
    with ExitStack() as patches:
        for owner, replacements in _replacements(gpu, operators, capability):
            patches.enter_context(mock.patch.multiple(owner, create=True, **replacements))
        patches.enter_context(mock.patch.dict(MATRIX_SIZES, cuda=64))
        if not freezes:
            patches.enter_context(mock.patch.multiple(gc, freeze=_nothing, unfreeze=_nothing))
        with Calls(operators), operators:
            yield gpu


def install_for_good():
    """For the set-up hook of a Ray worker."""
    _for_good.enter_context(simulated_cuda(freezes=True))


def _replacements(gpu, operators, capability):
    resize, run_backward = torch.UntypedStorage.resize_, torch.autograd._engine_run_backward
    init_process_group, chosen = dist.init_process_group, [0]

    def resize_and_count(storage, size):
        resize(storage, size)
        if hasattr(storage, "gpu_bytes"):
            gpu.allocate(storage)
        return storage

    def run_backward_in_the_modes(outputs, *args, **kwargs):
        """Hooks are Python code too, and autograd's formulas allocate beside their inputs."""
        with Calls(operators), operators.wanting(Request(any(map(on_gpu, outputs)))):
            return run_backward(outputs, *args, **kwargs)

    def join_over_gloo(backend, device_id=None, **options):
        assert backend == "gloo" or device_id.index == chosen[0], (
            "NCCL was given another GPU than the current one"
        )
        init_process_group(backend.replace("nccl", "gloo"), **options)

    def set_device(device):
        """With all GPUs visible, each rank must take that of its own number."""
        chosen[0] = device if isinstance(device, int) else device.index
        sees_all = os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES")
        assert chosen[0] == (int(os.environ["RANK"]) if sees_all else 0), (
            f"the rank took GPU {chosen[0]}"
        )

    def pinned_copy(tensor, *_):
        assert not on_gpu(tensor), "only host tensors can be pinned"
        storage_of(copy := tensor.clone()).pinned = True
        return copy

    class Stream:
        """Also an event. Work is done when it is issued, so only the host's waiting matters."""

        def __init__(self, *_, **__):
            pass

        def synchronize(self):
            gpu.wait("synchronize")

        def __getattr__(self, name):
            return Stream

    def device_of(tensor):
        is_on_gpu = on_gpu(tensor) and not gpu.in_library_kernel
        return CUDA if is_on_gpu else REAL.device.__get__(tensor)

    tensor = {
        "device": property(device_of),
        "is_cuda": property(on_gpu),
        "is_cpu": property(lambda tensor: not on_gpu(tensor) and REAL.is_cpu.__get__(tensor)),
        "pin_memory": pinned_copy,
        "is_pinned": is_pinned,
        "record_stream": _nothing,
    }
    cuda = {
        **dict.fromkeys(("Stream", "Event", "current_stream"), Stream),
        **dict.fromkeys(("is_available", "is_initialized"), lambda **_: True),
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or capability >= (8, 0)
        ),
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"],
        **dict.fromkeys(("stream", "device"), lambda _: nullcontext()),
        **dict.fromkeys(
            ("manual_seed_all", "empty_cache", "get_rng_state", "set_rng_state"), _nothing
        ),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda: gpu.peak),
        "memory_allocated": lambda: gpu.allocated,
        "reset_peak_memory_stats": gpu.reset_peak,
        "mem_get_info": lambda: (gpu.free, gpu.capacity),
        "synchronize": lambda *_: gpu.wait("synchronize"),
        "set_device": set_device,
        "current_device": lambda: 0,
        "device_count": lambda: 1,
        "get_device_name": lambda *_: "simulated",
        "get_device_capability": lambda *_: capability,
        "is_current_stream_capturing": lambda: False,
    }
    return [
        (torch.Tensor, tensor),
        (torch.cuda, cuda),
        (torch.accelerator, {"current_stream": Stream}),
        (torch.UntypedStorage, {"resize_": resize_and_count}),
        (torch.autograd, {"_engine_run_backward": run_backward_in_the_modes}),
        (torch, {"Generator": _Generator}),
        (dist, {"init_process_group": join_over_gloo, "ProcessGroupNCCL": _NcclOverGloo}),
        (compilation, {"_compiled": lambda function: function}),
    ]


class _NcclOverGloo:
    """A group that is built by hand, as a link for weights is."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        assert os.environ.get("TORCH_NCCL_BLOCKING_WAIT") == "1", (
            "a lost peer would end this process"
        )
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.abort = self._gloo.abort

    def broadcast(self, tensor, root):
        assert on_gpu(tensor) and tensor.is_contiguous(), "NCCL sends only dense tensors on a GPU"
        return self._gloo.broadcast(tensor, root)


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_cuda = is_cuda(device)
        return generator

    def __init__(self, device="cpu"):
        pass


def _nothing(*_, **__):
    pass
