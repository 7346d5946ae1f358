"""A simulated CUDA device, on which the code for GPUs runs with CPU tensors that pose as cuda:0.

It refuses what a GPU would refuse, counts waits for the device, and has a limited memory. It knows
nothing of streams, NCCL, Triton or speed, and torch.compile does nothing under it.
"""

from tests.support.simulated_cuda.runtime import install_for_good, simulated_cuda

__all__ = ["install_for_good", "simulated_cuda"]
