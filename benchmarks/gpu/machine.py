"""The device that the checks run on: its name, peak rate, clock and memory."""

import statistics
import time
from collections.abc import Callable

import torch

from workers.runtime.device import GIB

TIMED_RUNS = 3
# Dense bf16 TFLOP/s from NVIDIA's data sheets, by a part of the card's name. The first that fits
# counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
}


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def device_name() -> str:
    return torch.cuda.get_device_name() if device() == "cuda" else "CPU"


def peak_flops() -> float | None:
    return next((1e12 * rate for part, rate in PEAK_TFLOPS.items() if part in device_name()), None)


def median_seconds(work: Callable[[], object]) -> float:
    """Call it after `work` has run, so that nothing is compiled or allocated for the first time."""

    def clock() -> float:
        if device() == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    seconds = []
    for _ in range(TIMED_RUNS):
        start = clock()
        work()
        seconds.append(clock() - start)
    return statistics.median(seconds)


def reset_peak_memory() -> None:
    if device() == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def peak_memory() -> dict[str, float]:
    if device() != "cuda":
        return {}
    peaks = {
        "allocated": torch.cuda.max_memory_allocated(),
        "reserved": torch.cuda.max_memory_reserved(),
    }
    return {f"peak_{kind}_gib": size / GIB for kind, size in peaks.items()}
