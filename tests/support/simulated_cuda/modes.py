"""Follow every torch call: keep track of which side a tensor is on, and refuse what CUDA would."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.simulated_cuda.gpu import CPU, CUDA, on_gpu, storage_of

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# Their results, or the sizes of those, have to reach the host.
WAITING = (
    aten._local_scalar_dense,
    aten.nonzero,
    aten.masked_select,
    aten.masked_scatter_backward,
    aten.equal,
    aten._unique2,
    aten.unique_consecutive,
    aten.unique_dim,
    aten.bincount,
)
FACTORIES = {
    "tensor",
    "as_tensor",
    "empty",
    "zeros",
    "ones",
    "full",
    "arange",
    "rand",
    "randn",
    "randint",
}


class Request(NamedTuple):
    """Where the running call wants its results.

    If it is not explicit, that holds only where no input decides.
    """

    gpu: bool
    is_explicit: bool = False
    non_blocking: bool = False


def is_cuda(device):
    return isinstance(device, int) or (
        isinstance(device, str | torch.device) and torch.device(device).type == "cuda"
    )


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


class Operators(TorchDispatchMode):
    """Sees the operators that would launch kernels, also in the backward pass."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.requests = gpu, []

    @contextmanager
    def wanting(self, request):
        self.requests.append(request)
        try:
            yield
        finally:
            self.requests.pop()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind.__name__ in ("DTensor", "AsyncCollectiveTensor") for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        request = self.requests[-1] if self.requests else Request(gpu=False)
        if is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": CPU}
            request = request._replace(gpu=True, is_explicit=True)
        inputs = [
            tensor
            for tensor in tensors_in((*args, *kwargs.values()))
            if storage_of(tensor) is not None
        ]
        sides = [on_gpu(tensor) for tensor in inputs]
        if any(sides):
            on_host = [one for one, gpu in zip(inputs, sides, strict=True) if not gpu]
            self._check(operator, args, kwargs, on_host)
        elif not (operator.is_view or request.gpu):
            # A copy back to the GPU comes later in the same stream.
            for tensor in inputs:
                self.gpu.require_finished(tensor)
        result = self._run(operator, args, kwargs)
        to_gpu = request.gpu if request.is_explicit or not inputs else any(sides)
        old = [storage_of(tensor) for tensor in inputs]
        for storage in map(storage_of, tensors_in([result])):
            is_new = storage is not None and not any(storage is other for other in old)
            if (is_new and to_gpu) or hasattr(storage, "gpu_bytes"):
                self.gpu.allocate(storage)
        is_copy = operator is aten._to_copy.default and inputs and not result.is_meta
        if is_copy and to_gpu != sides[0]:
            if request.non_blocking and not to_gpu:  # torch then allocates pinned memory.
                storage_of(result).pinned = True
            self.gpu.copy(args[0] if to_gpu else result, to_gpu, request.non_blocking)
        return result

    def _run(self, operator, args, kwargs):
        self.gpu.in_library_kernel = operator.namespace in ("bitsandbytes", "tandem")
        try:
            return operator(*args, **kwargs)
        finally:
            self.gpu.in_library_kernel = False

    def _check(self, operator, args, kwargs, on_host):
        packet = operator.overloadpacket
        indices = list(tensors_in(args[1])) if packet in INDEXING else []
        if packet in WAITING or any(index.dtype == torch.bool for index in indices):
            self.gpu.wait(packet.__name__)
        if packet in (aten.copy_, aten._foreach_copy_):
            non_blocking = args[2] if len(args) > 2 else kwargs.get("non_blocking", False)
            for target, source in zip(tensors_in(args[:1]), tensors_in(args[1:2]), strict=True):
                if on_gpu(target) != on_gpu(source) and source.dim():
                    self.gpu.copy(
                        source if on_gpu(target) else target, on_gpu(target), non_blocking
                    )
            return
        # CUDA takes a host tensor as a number, and as an index at the price of a copy.
        for tensor in (tensor for tensor in on_host if tensor.dim() and tensor.numel()):
            if not (on_gpu(args[0]) and any(tensor is index for index in indices)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found cuda:0 and cpu in "
                    f"{packet}"
                )
            self.gpu.wait("host index")


class Calls(TorchFunctionMode):
    """Sees the calls of Python code, with the devices that they name."""

    def __init__(self, operators):
        super().__init__()
        self.operators, self.gpu = operators, operators.gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "_parse_to", "device", "_make_wrapper_subclass"):
            return function(*args, **kwargs)
        if name == "_varlen_attn":
            return self._varlen_attention(*args)
        if name in ("to", "cpu", "cuda") and isinstance(args[0], torch.Tensor):
            return self._move(name, *args, **kwargs)
        # Only CUDA counts integers.
        if name == "histc" and on_gpu(args[0]) and not args[0].is_floating_point():
            with self:
                return function(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        has_gpu_input = any(map(on_gpu, tensors_in(args)))
        request = Request(has_gpu_input)
        if name in ("numpy", "__array__", "tolist"):
            self._read(name, args[0])
        if (device := kwargs.get("device")) is not None or name in FACTORIES:
            request = Request(
                is_cuda(device) if device is not None else request.gpu, is_explicit=True
            )
            kwargs |= {"device": CPU} if is_cuda(device) else {}
        generator = kwargs.get("generator")
        if generator is not None and getattr(generator, "is_cuda", False) != request.gpu:
            raise RuntimeError(
                f"Expected a '{'cuda' if request.gpu else 'cpu'}' device type for generator"
            )
        pins = kwargs.pop("pin_memory", False)
        if name in ("tensor", "as_tensor") and request.gpu and not has_gpu_input:
            return self._move("cuda", function(*args, **kwargs))
        with self.operators.wanting(request):
            result = function(*args, **kwargs)
        if pins:
            storage_of(result).pinned = True
        return result

    def _read(self, name, tensor):
        if not on_gpu(tensor):
            self.gpu.require_finished(tensor)
        elif name == "tolist":
            self.gpu.wait(name)
        else:
            raise TypeError(
                "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first."
            )

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        device = {"cpu": CPU, "cuda": CUDA}.get(name)
        dtype = None
        non_blocking = kwargs.get("non_blocking", False)
        if name == "to":
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            device = args[0].device if args and isinstance(args[0], torch.Tensor) else device
        if device is not None and device.type == "meta":
            return torch._C.TensorBase.to(tensor, device, dtype or tensor.dtype)
        to_gpu = on_gpu(tensor) if device is None else is_cuda(device)
        with self.operators.wanting(Request(to_gpu, True, non_blocking)):
            return torch._C.TensorBase.to(
                tensor, dtype or tensor.dtype, copy=copy or to_gpu != on_gpu(tensor)
            )

    def _varlen_attention(
        self, query, key, value, query_offsets, key_offsets, most_q, most_k, _, scale, window, *__
    ):
        """As FlashAttention documents it, with its demands on the arguments."""
        assert query.dtype in (torch.bfloat16, torch.float16), "no such kernel"
        assert query.shape[-1] % 8 == 0, "no such kernel"
        assert query_offsets.dtype == key_offsets.dtype == torch.int32, "the offsets must be int32"
        assert all(map(on_gpu, (query, key, value, query_offsets, key_offsets))), (
            "an argument is on the host"
        )
        spans = [itertools.pairwise(offsets.tolist()) for offsets in (query_offsets, key_offsets)]
        outputs, log_sums = [], []
        with self.operators.wanting(Request(gpu=True)):
            for queries, keys in zip(*spans, strict=True):
                q = query[slice(*queries)].transpose(0, 1).float()
                k, v = (heads[slice(*keys)].transpose(0, 1).float() for heads in (key, value))
                assert q.shape[1] <= most_q, "a sequence exceeds the stated maximum"
                assert k.shape[1] <= most_k, "a sequence exceeds the stated maximum"
                query_places = torch.arange(k.shape[1] - q.shape[1], k.shape[1])
                back = query_places[:, None] - torch.arange(k.shape[1])
                left, right = (side if side >= 0 else k.shape[1] for side in window)
                mask = (-right <= back) & (back <= left)
                output = scaled_dot_product_attention(
                    q[None], k[None], v[None], mask, scale=scale, enable_gqa=True
                )
                outputs.append(output[0].transpose(0, 1))
                scores = (
                    q @ k.repeat_interleave(len(q) // len(k), 0).mT * (scale or q.shape[-1] ** -0.5)
                )
                log_sums.append(scores.detach().masked_fill(~mask, -torch.inf).logsumexp(-1))
            return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1), None
