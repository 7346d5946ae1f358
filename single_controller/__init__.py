"""Start a group of workers, on Ray or in this process, and call them as one.

Tandem's packages have common names, and a user's `config.py` or `reward.py` in the working
directory comes first on the import path. This is the first of them that a driver or a Ray worker
imports, so it pins them all.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

_ROOT = str(Path(__file__).resolve().parents[1])
_PACKAGES = "config", "reward", "rollout", "tandem", "tandem_internal", "trainer", "workers"


class _TandemPackageFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [_ROOT]) if name in _PACKAGES else None


sys.meta_path.insert(0, _TandemPackageFinder())
