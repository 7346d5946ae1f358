"""FlashAttention 3 and 4, against stand-ins that compute attention from its definition."""

import importlib.machinery
import sys
import types

import pytest
import torch

from benchmarks.gpu.attention import check_attention
from tests.support.simulated_cuda import simulated_cuda
from tests.workers.models.test_model_layer import by_the_book, log_sum_exp
from workers.attention.choice import choose_kernel, first_working_kernel, installed_kernels
from workers.attention.flash import flash_attn_3_kernel, flash_attn_4_kernel

CUDA = torch.device("cuda")


def version_3(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, **options
):
    left, right = options.pop("window_size")
    layout = (cu_seqlens_q, cu_seqlens_k, options.pop("softmax_scale"), left)
    asks = options.pop("return_attn_probs", 0)
    assert (max_seqlen_q, max_seqlen_k, right, options) == (5, 9, min(left, 0), {"causal": True})
    output = by_the_book(q, k, v, *layout)
    return (output, log_sum_exp(q, k, *layout)) if asks else output


def version_4(q, k, v, qv=None, *, window_size, return_lse=False, **options):
    assert qv is None and -1 not in window_size
    window = tuple(-1 if side is None else side for side in window_size)
    output, sums = version_3(q, k, v, window_size=window, return_attn_probs=True, **options)
    return output, sums if return_lse else None


@pytest.fixture
def install(monkeypatch, tmp_path):
    def package(distribution, module, function=None):
        (record := tmp_path / f"{distribution}-1.dist-info").mkdir()
        (record / "METADATA").write_text(f"Name: {distribution}\nVersion: 1\n")
        monkeypatch.syspath_prepend(tmp_path)
        for name in {module, module.partition(".")[0]} - sys.modules.keys():
            spec = importlib.machinery.ModuleSpec(name, None)
            monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(__spec__=spec))
        sys.modules[module].flash_attn_varlen_func = function

    return package


@pytest.mark.parametrize("has_sinks", [False, True])
def test_they_are_called_so_that_they_equal_sdpa(install, monkeypatch, has_sinks):
    install("flash_attn_3", "flash_attn_interface", version_3)
    install("flash_attn_4", "flash_attn.cute", version_4)
    monkeypatch.setattr("workers.attention.choice.PROBE_TOLERANCE", 1e-5)
    for kernel in (flash_attn_3_kernel, flash_attn_4_kernel):
        assert (
            first_working_kernel([kernel], torch.device("cpu"), torch.float32, 8, has_sinks)
            is kernel
        )


@pytest.mark.parametrize(
    ("major", "installed", "expected"),
    [
        (8, "234", "2"),
        (9, "234", "342"),
        (10, "234", "42"),
        (12, "234", "2"),
        (10, "2", "2"),
        (9, "4", "4"),
    ],
)
def test_each_is_tried_only_on_its_gpus(install, monkeypatch, major, installed, expected):
    packages = {
        "2": ("flash_attn", "flash_attn"),
        "3": ("flash_attn_3", "flash_attn_interface"),
        "4": ("flash_attn_4", "flash_attn.cute"),
    }
    for version in installed:
        install(*packages[version])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    names = [f"{packages[version][0]}_kernel" for version in expected]
    assert [kernel.__name__ for kernel in installed_kernels(CUDA)] == [*names, "varlen_kernel"]


def test_a_broken_one_is_passed_over_and_fails_the_gpu_check(install, messages):
    install("flash_attn_3", "flash_attn_interface", lambda query, *_, **__: query)
    with simulated_cuda():
        assert choose_kernel(CUDA, torch.bfloat16, 8).__name__ == "varlen_kernel"
        result = check_attention(16)
    assert "flash_attn_3_kernel is not used" in messages.text
    assert [failure.split()[0] for failure in result["failures"]] == ["flash_attn_3"]
    assert (result["chosen"], 0 < result["varlen_error"] < 0.02) == ("varlen", True)
