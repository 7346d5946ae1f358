"""Make the kernel caches writable before torch is imported, or some libraries fail to import."""

import os
import tempfile
from pathlib import Path

from config.findings import Finding
from tandem_internal.paths import is_writable


def use_writable_caches() -> list[Finding]:
    """Point each read-only cache's variable at a temporary folder, and report the result."""
    home = Path(os.environ.get("HOME", "/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    defaults = {
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or home, ".triton", "cache"),
        "TORCHINDUCTOR_CACHE_DIR": Path(tempfile.gettempdir()),
        "TORCH_EXTENSIONS_DIR": cache / "torch_extensions",
        "VLLM_CACHE_ROOT": cache / "vllm",
        "FLASHINFER_WORKSPACE_BASE": home,
        "CUDA_CACHE_PATH": home / ".nv",
    }
    folders = {
        name: Path(os.environ.get(name) or default).expanduser()
        for name, default in defaults.items()
    }
    read_only = {name: folder for name, folder in folders.items() if not is_writable(folder)}
    if not read_only:
        return [Finding("caches", "pass", "The kernel caches are writable.")]
    fallback = _private_folder()
    os.environ.update({name: str(fallback / name.lower()) for name in read_only})
    return [
        Finding(
            "caches",
            "warn",
            f"Cannot write to {', '.join(map(str, read_only.values()))}, so kernels are cached in "
            f"{fallback}. To choose the place, set {', '.join(read_only)}.",
        )
    ]


def _private_folder() -> Path:
    """Return a folder that all of this user's jobs share.

    Compiled code is loaded from it, so the user must own it.
    """
    folder = Path(tempfile.gettempdir(), f"tandem-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    is_own = folder.lstat().st_uid == os.getuid()
    return folder if is_own else Path(tempfile.mkdtemp(prefix="tandem-cache-"))
