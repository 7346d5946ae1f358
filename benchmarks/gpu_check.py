"""Check Tandem on one GPU: that it learns, that its gradient is right, and its memory and speed.

Weights are random, and nothing is downloaded. It needs neither Ray nor vLLM, and torch 2.11 will
do. With --shapes tiny it also runs on a CPU. The exit status is 1 if a check fails. A missed speed
target is only reported.
"""

import argparse
import gc
import sys
from importlib.util import find_spec
from pathlib import Path

from tandem_internal.machine import collect_garbage_less_often

# By module. torch and transformers bring the rest.
PACKAGES = {
    "torch": "torch",
    "transformers": "transformers",
    "bitsandbytes": "bitsandbytes",
    "hydra": "hydra-core",
    "omegaconf": "omegaconf",
    "peft": "peft",
    "PIL": "pillow",
    "psutil": "psutil",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "rich": "rich",
}
SHAPES = ("0.5B", "1.5B", "7B", "0.6B", "tiny")
PARTS = ("cache", "learning", "attention", "experts", "gradient", "stock", "compiled")


def main(arguments: list[str]) -> None:
    epilog = f"It needs these packages: {', '.join(PACKAGES.values())}."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    parser.add_argument(
        "--out", type=Path, help="a JSON file for the results, written again after each check"
    )
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["1.5B", "7B", "0.6B"])
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[])
    parser.add_argument(
        "--minutes", type=float, default=7, help="no check is begun after this long"
    )
    for name in ("prompts", "prompt-length", "longest-response"):
        parser.add_argument(f"--{name}", type=int, help="instead of the shape's own")
    parser.add_argument("--tokens", type=int, help="the token budget, instead of the plan's")
    options = parser.parse_args(arguments)
    names = " ".join(package for module, package in PACKAGES.items() if not find_spec(module))
    if names:
        sys.exit(
            f"Install what is missing: pip install {names}\nFor a machine without a network, "
            f"`pip wheel -w wheels {names}` on another gathers the files."
        )
    collect_garbage_less_often()
    from benchmarks.gpu.checks import run_checks

    gc.freeze()  # Each check ends with collections, which need not walk the libraries.
    if failed := run_checks(options):
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main(sys.argv[1:])
