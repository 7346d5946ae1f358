"""Public data sets for `tandem prepare`, read from the hub or from a local folder.

Each keeps its own licence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from config.errors import UserError
from config.log import log
from config.schema import DataConfig
from reward.scorers.boxes import last_boxed
from trainer.data.examples import verl_row
from trainer.data.files import read_rows
from trainer.data.hub import HubDataset
from trainer.data.rows import SURROGATE, Row

SUFFIXES = (".parquet", ".jsonl", ".json", ".gz")
BOXED_INSTRUCTION = "Reason step by step, and put the final answer in \\boxed{}."


@dataclass(frozen=True)
class DataSet:
    """A recipe that converts a public data set to rows in verl's schema."""

    data_source: str
    on_hub: dict[str, tuple[str, str]]
    """The repository and file pattern of each split, if the data set is on the hub."""
    question: str
    """The column that holds the question."""
    solution: str
    """The column that holds the solution."""
    instruction: str
    """The text that is appended to each question."""
    final_answer: Callable[[str], str | None] = str.strip
    """A function that extracts the ground truth from a solution."""

    def build(self, source: Path | None) -> dict[str, list[Row]]:
        """Return the rows by split, from the folder `source` or else from the hub."""
        if source is None and not self.on_hub:
            raise UserError(
                f"{self.data_source} is not on the hub. Name its folder in a copy of "
                "github.com/lasgroup/SDPO with --source: the one that holds train.json."
            )
        if source is None:
            fix = "Download it elsewhere, and name it with --source."
            files = {
                split: HubDataset(name, None, fix).files_matching(pattern)
                for split, (name, pattern) in self.on_hub.items()
            }
        else:
            locations = self.on_hub or {split: ("", f"{split}.json") for split in ("train", "test")}
            files = {
                split: _in_folder(source.expanduser(), split, glob)
                for split, (_, glob) in locations.items()
            }
        if not files["train"]:
            raise UserError(
                "--source must name a folder that holds train.jsonl or train.parquet, unlike "
                f"{source}."
            )
        return {split: self._rows(split, paths) for split, paths in files.items() if paths}

    def _rows(self, split: str, files: list[Path]) -> list[Row]:
        rows: list[Row] = []
        for location, item in chain.from_iterable(read_rows(file, DataConfig()) for file in files):
            question = _text(item, self.question, location)
            solution = _text(item, self.solution, location)
            if not (answer := self.final_answer(solution)):
                log.warning("%s has no final answer, and is left out.", location)
                continue
            prompt = f"{question} {self.instruction}" if self.instruction else question
            row = verl_row(
                self.data_source,
                prompt,
                answer,
                split=split,
                index=len(rows),
                question=question,
                answer=solution,
            )
            if isinstance(system := item.get("system"), str) and system.strip():
                row["prompt"].insert(
                    0, {"role": "system", "content": _text(item, "system", location)}
                )
            rows.append(row | {"images": item["images"]} if "images" in item else row)
        if not rows:
            raise UserError(f"There are no usable rows in {files[0]}.")
        return rows


def _text(item: object, column: str, location: str) -> str:
    place = f"{location}, column {column}"
    if not isinstance(item, dict) or not isinstance(item.get(column), str | int | float):
        raise UserError(f"{place}: it is missing. Are these the files of this data set?")
    if SURROGATE.search(str(item[column])):
        raise UserError(f"{place}: it is not valid Unicode. Save the file as UTF-8.")
    return str(item[column])


def _in_folder(folder: Path, split: str, hub_pattern: str) -> list[Path]:
    """Return the files named after the split, or else those in a copy of the repository."""
    patterns = [f"{split}.*", f"{split}-*"]
    if split == "train" or split in hub_pattern:
        patterns.append(hub_pattern)
    for pattern in patterns:
        if files := [file for file in sorted(folder.glob(pattern)) if file.suffix in SUFFIXES]:
            return [file for file in files if file.suffix == files[0].suffix]
    return []


def _splits(repository: str, folder: str) -> dict[str, tuple[str, str]]:
    return {split: (repository, f"{folder}/{split}-*.parquet") for split in ("train", "test")}


DATA_SETS = {
    "gsm8k": DataSet(
        "openai/gsm8k",
        {
            split: ("openai/gsm8k", f"main/{split}-00000-of-00001.parquet")
            for split in ("train", "test")
        },
        "question",
        "answer",
        'Reason step by step, then write "####" and the final number.',
        lambda solution: solution.rpartition("####")[2].strip().replace(",", ""),
    ),
    "math": DataSet(
        "DigitalLearningGmbH/MATH-lighteval",
        _splits("DigitalLearningGmbH/MATH-lighteval", "data"),
        "problem",
        "solution",
        BOXED_INSTRUCTION,
        last_boxed,
    ),
    "deepscaler": DataSet(
        "deepscaler",
        {
            "train": ("agentica-org/DeepScaleR-Preview-Dataset", "deepscaler.json"),
            "test": ("HuggingFaceH4/aime_2024", "data/train-*.parquet"),
        },
        "problem",
        "answer",
        BOXED_INSTRUCTION,
    ),
    **{name: DataSet(name, {}, "prompt", "answer", "") for name in ("sciknoweval", "tooluse")},
    "geo3k": DataSet(
        "hiyouga/geometry3k",
        _splits("hiyouga/geometry3k", "data"),
        "problem",
        "answer",
        "First reason between <think> and </think>, then put the final answer in \\boxed{}.",
    ),
}
