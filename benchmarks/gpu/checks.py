"""Run the checks one after the other, and report them."""

import argparse
import functools
import gc
import json
import logging
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import transformers

from benchmarks.gpu import machine
from benchmarks.gpu.attention import check_attention
from benchmarks.gpu.experts import check_experts
from benchmarks.gpu.kept_cache import check_kept_cache
from benchmarks.gpu.learning import RECIPES, check_learning
from benchmarks.gpu.update import Case, check_gradient, check_stock, check_update
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from config.schema import ACTOR
from workers.runtime.node import installed_versions

Result = dict[str, Any]
Check = tuple[str, Callable[[], Result]]
CASES = {
    "tiny": Case("tiny", prompts=2, prompt_length=24, shortest_response=8, longest_response=32),
    "0.5B": Case("0.5B"),
    "1.5B": Case("1.5B"),
    "7B": Case("7B", prompts=8, lora_rank=32),
    # One sequence of 16,384 tokens in each micro-batch, as in prime-rl's benchmark.
    "0.6B": Case(
        "0.6B", 2, 1, prompt_length=1, shortest_response=16383, longest_response=16383, tokens=16384
    ),
}
# From prime-rl's BENCHMARKS.md of February 2026: Qwen3-0.6B on one H100, with gradient
# checkpointing.
PRIME_RL_TOKENS_PER_SECOND = 11_900
TIMES_STOCK, SHARE_OF_PEAK = 2.5, 0.45


def run_checks(options: argparse.Namespace) -> list[str]:
    """Returns the names of those that failed."""
    if machine.device() == "cpu" and options.shapes != ["tiny"]:
        sys.exit("There is no GPU here. On a CPU, try --shapes tiny.")
    transformers.logging.disable_progress_bar()
    logging.basicConfig(format="%(message)s")  # For Tandem's warnings.
    start, cases = time.monotonic(), {shape: _case(shape, options) for shape in options.shapes}
    results: dict[str, Result] = {}
    record: Result = {
        "device": machine.device_name(),
        "versions": installed_versions(),
        "checks": results,
    }
    record["cases"] = {shape: asdict(case) for shape, case in cases.items()}
    print(f"On {record['device']}, with {record['versions']}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for name, check in _checks(cases, options.skip, Path(folder)):
            is_late = time.monotonic() - start > 60 * options.minutes
            results[name] = (
                {"failures": ["it was not begun within --minutes"]} if is_late else _attempt(check)
            )
            print(_line(name, results[name]), flush=True)
            record |= {"targets": list(_targets(results)), "seconds": time.monotonic() - start}
            if options.out:
                options.out.write_text(json.dumps(record, indent=2))
    for target in _targets(results):
        verdict = "met" if target["is_met"] else "missed"
        print(f"{target['name']}: {target['value']:,.2f} against {target['target']:,}: {verdict}")
    print(f"The checks took {time.monotonic() - start:.0f} s.")
    return [name for name, result in results.items() if result["failures"]]


def _case(shape: str, options: argparse.Namespace) -> Case:
    names = ("prompts", "prompt_length", "longest_response", "tokens")
    return replace(
        CASES[shape], **{name: value for name in names if (value := getattr(options, name))}
    )


def _checks(cases: dict[str, Case], skipped: list[str], folder: Path) -> Iterator[Check]:
    """Those of correctness come first, in case time runs out."""
    compiles = "compiled" not in skipped

    def on_model(check: Callable[..., Result], case: Case, *arguments: Any) -> Callable[[], Result]:
        return lambda: check(case, _model(case.shape, folder), *arguments)

    def learning(recipe: str) -> Result:
        # The other recipes would only compile the same parts again, for a model of their own.
        compiled = f"{ACTOR}.use_torch_compile={compiles and recipe == 'grpo'}"
        return check_learning(
            recipe, _model("tiny", folder), folder / recipe.replace(" ", "_"), compiled
        )

    if "cache" not in skipped:
        yield "a KV cache kept under new weights", lambda: check_kept_cache(_model("tiny", folder))
    if "learning" not in skipped:
        yield from (
            (f"learning, {recipe}", functools.partial(learning, recipe)) for recipe in RECIPES
        )
    if "attention" not in skipped:
        yield (
            "attention kernels",
            functools.partial(check_attention, 32 if list(cases) == ["tiny"] else 4096),
        )
    if "experts" not in skipped:
        size = ("tiny experts", 64) if list(cases) == ["tiny"] else ("30B-A3B", 8192)
        yield "a layer of experts", functools.partial(check_experts, *size)
    for shape, case in cases.items():
        shares_prompts = case.samples > 1 and not case.lora_rank
        if shares_prompts and "gradient" not in skipped:
            small = replace(case, prompts=2)
            yield f"{shape}, gradient", on_model(check_gradient, small, compiles)
            yield f"{shape}, gradient in fp16", on_model(check_gradient, small, compiles, "fp16")
        modes = {"compiled": True, "eager": False} if compiles else {"eager": False}
        for mode, compiled in list(modes.items())[: 1 if case.lora_rank else None]:
            yield f"{shape}, Tandem {mode}", on_model(check_update, case, compiled)
            if not case.lora_rank and "stock" not in skipped:
                yield f"{shape}, stock {mode}", on_model(check_stock, case, compiled)
        shutil.rmtree(folder / shape, ignore_errors=True)


def _model(shape: str, folder: Path) -> Path:
    target = folder / shape
    return (
        target if target.exists() else write_random_model(SHAPES[shape], target, machine.device())
    )


def _attempt(check: Callable[[], Result]) -> Result:
    start = time.monotonic()
    try:
        result = check()
    except Exception as error:  # The later checks may still tell something.
        traceback.print_exc()
        result = {
            "failures": [f"{type(error).__name__}: {error}"],
            "traceback": traceback.format_exc(),
        }
    gc.collect()
    return result | {"check_seconds": time.monotonic() - start}


def _line(name: str, result: Result) -> str:
    figures = [
        f"{key} {value:{',.0f' if value >= 1000 else '.3g'}}"
        if isinstance(value, float)
        else f"{key} {value}"
        for key, value in result.items()
        if key not in ("failures", "traceback") and value is not None
    ]
    verdict = f"FAIL ({'; '.join(result['failures']):.500})" if result["failures"] else "pass"
    return f"{name}: {verdict}. {', '.join(figures)}"


def _targets(results: dict[str, Result]) -> Iterator[Result]:
    def figure(name: str, key: str = "tokens_per_second") -> float | None:
        return results.get(name, {}).get(key)

    def target(name: str, value: float, wanted: float) -> Result:
        return {"name": name, "value": value, "target": wanted, "is_met": value >= wanted}

    for mode in ("eager", "compiled"):
        if (own := figure("1.5B, Tandem compiled")) and (stock := figure(f"1.5B, stock {mode}")):
            yield target(f"1.5B, times as fast as stock {mode}", own / stock, TIMES_STOCK)
    if share := figure("1.5B, Tandem compiled", "share_of_peak"):
        yield target("1.5B, share of the card's bf16 peak", share, SHARE_OF_PEAK)
    if own := figure("0.6B, Tandem compiled"):
        yield target(
            "0.6B, tokens a second beside prime-rl's on an H100", own, PRIME_RL_TOKENS_PER_SECOND
        )
