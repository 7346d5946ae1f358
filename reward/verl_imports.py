"""Serve a user's imports of verl's scorers and tool classes with Tandem's own, where verl is not installed."""

import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from reward import tools
from reward.scorers import countdown, default_compute_score, equivalence, gsm8k
from reward.scorers.competition_math import boxed_score, dapo_score, format_reward, geometry_score

SCORES = "verl.utils.reward_score"


def _last_box_with_command(text: str) -> str | None:
    content = equivalence.last_boxed(text)
    return None if content is None else f"\\boxed{{{content}}}"


def _math_verify_score(model_output: str, ground_truth: Any) -> float:
    return boxed_score(model_output, ground_truth)


BOXES = {"last_boxed_only_string": _last_box_with_command, "remove_boxed": equivalence.last_boxed}
MATH = {"compute_score": boxed_score, "is_equiv": equivalence.is_equivalent, **BOXES}
MODULES: dict[str, dict[str, Any]] = {
    "verl": {},
    "verl.utils": {},
    SCORES: {"default_compute_score": default_compute_score, "_default_compute_score": default_compute_score},
    f"{SCORES}.gsm8k": {"compute_score": gsm8k.compute_score, "extract_solution": gsm8k.extract_solution},
    f"{SCORES}.math": MATH,
    f"{SCORES}.math_reward": MATH,
    f"{SCORES}.math_verify": {"compute_score": _math_verify_score},
    f"{SCORES}.math_dapo": {"compute_score": dapo_score, **BOXES},
    f"{SCORES}.geo3k": {"compute_score": geometry_score, "format_reward": format_reward, "acc_reward": boxed_score},
    f"{SCORES}.countdown": {"compute_score": countdown.compute_score},
    "verl.tools": {},
    "verl.tools.base_tool": {
        name: getattr(tools, name) for name in ("BaseTool", "OpenAIFunctionToolSchema", "ToolResponse")
    },
    "verl.tools.gsm8k_tool": {"Gsm8kTool": tools.Gsm8kTool},
    "verl.tools.schemas": {
        name: getattr(tools, name) for name in ("OpenAIFunctionSchema", "OpenAIFunctionToolSchema", "ToolResponse")
    },
}


def _import_error(name: str) -> ImportError:
    return ImportError(
        f"{name} belongs to verl, which is not installed. Tandem stands in only for its scorers ({SCORES}) and tool "
        "base classes. Copy what you need into your own file, or install verl beside Tandem."
    )


class _VerlImporter(Loader):
    """An import hook that builds the modules in `MODULES`, and explains that verl's other modules are missing."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "verl":
            return None
        if name not in MODULES:
            raise _import_error(name)
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def missing_attribute(name: str) -> Any:
            # The import system looks a submodule up as an attribute before it loads it.
            is_import_lookup = name.startswith("__") or f"{module.__name__}.{name}" in MODULES
            raise AttributeError(name) if is_import_lookup else _import_error(f"{module.__name__}.{name}")

        vars(module).update(MODULES[module.__name__], __getattr__=missing_attribute)


def stand_in_for_verl() -> None:
    """Make the modules in `MODULES` importable, unless verl itself is installed."""
    if importlib.util.find_spec("verl") is None:
        sys.meta_path.insert(0, _VerlImporter())
