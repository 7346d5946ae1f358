"""Real shared libraries that fail, or stand in for NVIDIA's driver."""

import shutil
import subprocess

import pytest

FAULTS = {
    "undefined symbol": (
        "extern int _ZN3c107GoneE; void *PyInit_flash_attn_2_cuda(void) { return &_ZN3c107GoneE; }"
    ),
    "libcudart": (
        "int cudaMalloc(void); int PyInit_flash_attn_2_cuda(void) { return cudaMalloc(); }"
    ),
    "crash": "int PyInit_flash_attn_2_cuda(void) { return *(volatile int *)0; }",
}


def compile_library(file, source, *flags):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler to build the faulty library with")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-xnone", "-o", file, *flags],
        input=source,
        text=True,
        check=True,
    )


def install_broken_flash_attn(hardware, fault):
    (hardware / "flash_attn").mkdir()
    (hardware / "flash_attn" / "__init__.py").write_text("import flash_attn_2_cuda")
    (record := hardware / "flash_attn-2.7.4+cu11torch2.4.dist-info").mkdir()
    (record / "METADATA").write_text(
        "Metadata-Version: 2.1\nName: flash-attn\nVersion: 2.7.4+cu11torch2.4\n"
    )
    compile_library(
        runtime := hardware / "runtime.so",
        "int cudaMalloc(void) { return 0; }",
        "-Wl,-soname,libcudart.so.11.0",
    )
    compile_library(
        hardware / "flash_attn_2_cuda.so", FAULTS[fault], *[runtime] * (fault == "libcudart")
    )
