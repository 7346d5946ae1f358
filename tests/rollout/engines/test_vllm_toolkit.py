"""fp8 must start on a node without a CUDA toolkit."""

import os

import pytest

from rollout.engines.vllm import toolkit


@pytest.mark.parametrize(
    ("release", "environment", "expected"),
    [
        (None, {"PATH": "{}/bin"}, "0"),
        ("11.5", {"PATH": "{}/bin"}, "0"),
        ("13.0", {"PATH": "{}/bin"}, None),
        ("12.10", {"PATH": "{}/other", "CUDA_HOME": "{}"}, None),
        ("13.0", {"PATH": "{}/bin", "CUDA_HOME": "{}/other"}, "0"),
        (None, {"PATH": "{}/bin", "VLLM_USE_DEEP_GEMM": "1"}, "1"),
    ],
)
def test_deep_gemm_is_off_unless_it_can_compile(
    monkeypatch, tmp_path, release, environment, expected
):
    if release:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/nvcc").write_text(
            f"#!/bin/sh\necho Cuda compilation tools, release {release}, V{release}.1\n"
        )
        (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setattr(toolkit, "DEFAULT_CUDA_HOME", str(tmp_path / "absent"))
    with monkeypatch.context() as patch:
        patch.setattr(
            os, "environ", {name: value.format(tmp_path) for name, value in environment.items()}
        )
        toolkit.avoid_kernels_that_need_nvcc()
        assert os.environ.get("VLLM_USE_DEEP_GEMM") == expected
