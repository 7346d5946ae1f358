"""Keep compilers' caches writable. Some libraries fail on import otherwise, so this comes before torch."""

import os
import tempfile
from pathlib import Path

from config.findings import Finding
from config.system.paths import is_writable


def use_writable_caches() -> list[Finding]:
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
    wanted = {name: Path(os.environ.get(name) or default).expanduser() for name, default in defaults.items()}
    if not (locked := {name: folder for name, folder in wanted.items() if not is_writable(folder)}):
        return [Finding("caches", "pass", "The kernel caches are writable.")]
    local = _private_folder()
    os.environ.update({name: str(local / name.lower()) for name in locked})
    text = f"Cannot write to {', '.join(map(str, locked.values()))}, so kernels are cached in {local}."
    return [Finding("caches", "warn", f"{text} To choose the place, set {', '.join(locked)}.")]


def _private_folder() -> Path:
    """The same for each of a user's jobs. Compiled code is loaded from it, so no one else may own it."""
    folder = Path(tempfile.gettempdir(), f"tandem-cache-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder if folder.lstat().st_uid == os.getuid() else Path(tempfile.mkdtemp(prefix="tandem-cache-"))
