"""The files of an evaluation's folder. The results come last, and mark it as finished."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.log import log
from trainer.storage.folder_lock import lock_folder
from trainer.storage.run_folder import RECORD
from trainer.storage.shared_outputs import new_attempt_folder

SAMPLES, RESULTS = "samples.jsonl", "results.json"
Sample = dict[str, Any]


def is_evaluation(folder: Path) -> bool:
    """Return whether `tandem evaluate` has written to a folder, even if it has not finished."""
    return (folder / SAMPLES).is_file()


def require_free(folder: Path) -> None:
    """Raise if an evaluation would replace the records of a finished one, or those of a run."""
    for name, content in ((RESULTS, "an evaluation already"), (RECORD, "a training run")):
        if (folder / name).exists():
            raise UserError(f"{folder} holds {content}. Name another folder with --out.")


@contextmanager
def evaluating_into(folder: Path) -> Iterator[None]:
    """Lock a folder, and set aside the samples of an evaluation that was interrupted in it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock_folder(folder, "name another folder with --out"))
            require_free(folder)  # Only now is it certain that no other job is about to finish.
            if is_evaluation(folder):
                moved = (folder / SAMPLES).rename(new_attempt_folder(folder) / SAMPLES)
                log.info("An unfinished evaluation starts again. Its samples are now in %s", moved)
        except OSError as error:
            raise UserError(
                f"{folder} cannot be written ({error.strerror}). Name another folder with --out."
            ) from None
        yield


def content_ids(identity: Any) -> Sample:
    """Return a sample's fields that recognise its prompt, and its whole row, in any file."""
    return {f"{part}_hash": f"{identity[part]:016x}" for part in ("prompt", "row")}


def sample_groups(folder: Path) -> Iterator[list[Sample]]:
    """Yield the samples of each row that the evaluation has counted."""
    return filter(_was_sampled, _groups(folder / SAMPLES))


def _groups(file: Path) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    with file.open("rb") as lines:
        for sample in map(json.loads, lines):
            if group and sample["sample"] == 0:
                yield group
                group = []
            group.append(sample)
    if group:
        yield group


def _was_sampled(group: list[Sample]) -> bool:
    return all(sample.get("failure_kind") != "unsampled" for sample in group)
