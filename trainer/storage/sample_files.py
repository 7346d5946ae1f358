"""The files of a run's sampled episodes, one for each step, within a bounded total size."""

import gzip
import zlib
from itertools import count
from pathlib import Path
from typing import Any

from trainer.storage.atomic import replacing
from trainer.storage.run_folder import step_file, step_files
from trainer.storage.upgrade import record_text, upgraded

FOLDERS = {"train": "samples", "validation": "validation_samples"}
MOST_BYTES = {"train": 75_000_000, "validation": 25_000_000}
MOST_STEPS, LATEST_STEPS = 256, 4
FASTEST_COMPRESSION = 1


def sample_files(run_folder: Path, split: str) -> dict[int, Path]:
    """Return the files by step, the newest first."""
    return step_files(run_folder, FOLDERS[split])


def write_sample(run_folder: Path, step: int, split: str, episodes: list[dict[str, Any]]) -> None:
    """Write a step's episodes, and delete earlier steps if there are too many."""
    file = step_file(run_folder, FOLDERS[split], step)
    file.parent.mkdir(exist_ok=True)
    text = record_text("samples", {"step": step, "episodes": episodes})
    with replacing(file) as partial:
        partial.write_bytes(gzip.compress(text.encode(), FASTEST_COMPRESSION, mtime=0))
    files = sample_files(run_folder, split)
    sizes = {earlier: path.stat().st_size for earlier, path in files.items()}
    for earlier in files.keys() - steps_to_keep(sizes, MOST_BYTES[split]):
        files[earlier].unlink()


def read_sample(run_folder: Path, step: int, split: str) -> list[dict[str, Any]]:
    """Return a step's episodes. Raise as `upgraded` does, or OSError if there is no such file."""
    file = step_file(run_folder, FOLDERS[split], step)
    if file.exists():
        try:
            text = gzip.decompress(file.read_bytes())
        except (EOFError, zlib.error) as error:
            raise ValueError(f"{file} is damaged.") from error
    else:  # Before format 4, the files were not compressed.
        file = file.with_suffix("")
        text = file.read_bytes()
    return upgraded("samples", text, file)["episodes"]


def steps_to_keep(sizes: dict[int, int], most_bytes: int) -> set[int]:
    """Return the first step, the latest ones, and as many evenly spaced ones as fit.

    The stride is a power of two, so no step is wanted that an earlier call has dropped.
    """
    steps = sorted(sizes)
    for power in count():
        kept = {step for step in steps if step % 2**power == 0}
        kept |= {steps[0], *steps[-LATEST_STEPS:]}
        if len(kept) <= MOST_STEPS and sum(map(sizes.__getitem__, kept)) <= most_bytes:
            return kept
        if 2**power > steps[-1]:
            break
    return {steps[0], steps[-1]}
