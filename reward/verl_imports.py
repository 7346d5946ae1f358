"""Serve a user's imports of verl's scorers and tool classes, where verl is not installed."""

import importlib.util
import sys
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from reward import verl_scorers
from reward.scorers import countdown, default_compute_score, gsm8k, search
from reward.scorers.boxes import last_boxed
from reward.scorers.competition_math import acc_reward, boxed_score, format_reward, geometry_score
from tandem_internal import tool_classes as tools

SCORES = "verl.utils.reward_score"


class _Sampler:
    """The base class of verl's samplers."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass


def _from(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


BOXES = {"last_boxed_only_string": verl_scorers.last_boxed_only_string, "remove_boxed": last_boxed}
MATH = {"compute_score": boxed_score, "is_equiv": verl_scorers.is_equiv, **BOXES}
DAPO = _from(verl_scorers, "normalize_final_answer verify is_correct_minerva is_correct_strict_box")
SCHEMAS = _from(tools, "OpenAIFunctionSchema OpenAIFunctionToolSchema ToolResponse")
MODULES: dict[str, dict[str, Any]] = {
    "verl": {"DataProto": Any},
    "verl.utils": {},
    # Tracing is always off.
    "verl.utils.rollout_trace": {"rollout_trace_op": lambda function: function},
    SCORES: dict.fromkeys(
        ("default_compute_score", "_default_compute_score"), default_compute_score
    ),
    f"{SCORES}.gsm8k": _from(gsm8k, "compute_score extract_solution"),
    f"{SCORES}.math": MATH,
    f"{SCORES}.math_reward": MATH,
    f"{SCORES}.math_batch": {"compute_score_batched": verl_scorers.batched_score},
    f"{SCORES}.math_verify": {"compute_score": verl_scorers.math_verify_score},
    f"{SCORES}.math_dapo": {"compute_score": verl_scorers.dapo_score, **DAPO, **BOXES},
    f"{SCORES}.prime_math": {
        "compute_score": verl_scorers.prime_score,
        "grade_answer": verl_scorers.is_equiv,
    },
    f"{SCORES}.geo3k": {
        "compute_score": geometry_score,
        "format_reward": format_reward,
        "acc_reward": acc_reward,
    },
    f"{SCORES}.countdown": _from(countdown, "compute_score"),
    f"{SCORES}.search_r1_like_qa_em": _from(
        search,
        "compute_score compute_score_subem extract_solution normalize_answer em_check subem_check",
    ),
    "verl.experimental": {},
    "verl.experimental.dataset": {},
    "verl.experimental.dataset.sampler": dict.fromkeys(
        ("AbstractSampler", "AbstractCurriculumSampler"), _Sampler
    ),
    "verl.protocol": {"DataProto": Any},  # A sampler's `update` is annotated with it.
    "verl.tools": {},
    "verl.tools.base_tool": {"BaseTool": tools.BaseTool, **SCHEMAS},
    "verl.tools.function_tool": _from(tools, "function_tool"),
    "verl.tools.gsm8k_tool": _from(verl_scorers, "Gsm8kTool"),
    "verl.tools.schemas": SCHEMAS
    | _from(tools, "OpenAIFunctionParametersSchema OpenAIFunctionPropertySchema"),
}


def _import_error(name: str) -> ImportError:
    return ImportError(
        f"{name} belongs to verl, which is not installed. Tandem stands in only for its scorers "
        f"({SCORES}) and tool helpers. Copy what you need into your own file, or install verl "
        "beside Tandem."
    )


class _VerlImporter(Loader):
    """An import hook that builds the modules in `MODULES`, and says why others are missing."""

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
            raise (
                AttributeError(name)
                if is_import_lookup
                else _import_error(f"{module.__name__}.{name}")
            )

        vars(module).update(MODULES[module.__name__], __getattr__=missing_attribute)


def stand_in_for_verl() -> None:
    """Make the modules in `MODULES` importable, unless verl itself is installed."""
    if importlib.util.find_spec("verl") is None:
        sys.meta_path.insert(0, _VerlImporter())
