"""Public data sets, from the hub or from a folder of their files. Each keeps its own licence."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from config.errors import UserError
from config.schema import DataConfig
from reward.scorers.equivalence import last_boxed
from trainer.data.examples import BadRowError, Row, column_with_bad_text, verl_row
from trainer.data.files import hub_files, read_rows

log = logging.getLogger("tandem")
SUFFIXES = (".parquet", ".jsonl", ".json", ".gz")
FROM_SDPO = "Name its folder in a copy of github.com/lasgroup/SDPO with --source: the one that holds train.json."
BOXED = "Reason step by step, and put the final answer in \\boxed{}."


@dataclass(frozen=True)
class DataSet:
    data_source: str
    on_hub: dict[str, tuple[str, str]]
    """By split: the repository, and the pattern of the files in it. Empty for a set that is published elsewhere."""
    question: str
    solution: str
    instruction: str
    final_answer: Callable[[str], str | None] = str.strip

    def build(self, source: Path | None) -> dict[str, list[Row]]:
        if source is None and not self.on_hub:
            raise UserError(f"{self.data_source} is not on the hub. {FROM_SDPO}")
        if source is None:
            files = {
                split: hub_files(*place, "Download it elsewhere, and name it with --source.")
                for split, place in self.on_hub.items()
            }
        else:
            places = self.on_hub or {split: ("", f"{split}.json") for split in ("train", "test")}
            files = {split: _in_folder(source.expanduser(), split, place) for split, place in places.items()}
        if not files["train"]:
            raise UserError(f"--source must name a folder that holds train.jsonl or train.parquet, unlike {source}.")
        return {split: self._rows(split, found) for split, found in files.items() if found}

    def _rows(self, split: str, files: list[Path]) -> list[Row]:
        rows: list[Row] = []
        for place, item in (placed for file in files for placed in read_rows(file, DataConfig().max_row_bytes)):
            try:
                question, solution = (_text(item, column) for column in (self.question, self.solution))
            except BadRowError as error:
                raise UserError(f"{place}, {error}") from None
            if not (answer := self.final_answer(solution)):
                log.warning("%s has no final answer, and is left out.", place)
                continue
            prompt = f"{question} {self.instruction}" if self.instruction else question
            row = verl_row(
                self.data_source, prompt, answer, split=split, index=len(rows), question=question, answer=solution
            )
            if isinstance(system := item.get("system"), str) and system.strip():
                row["prompt"].insert(0, {"role": "system", "content": _text(item, "system")})
            rows.append(row | {"images": item["images"]} if "images" in item else row)
        if not rows:
            raise UserError(f"There are no usable rows in {files[0]}.")
        return rows


def _text(item: object, column: str) -> str:
    if not isinstance(item, dict) or not isinstance(item.get(column), str | int | float):
        raise BadRowError(column, "it is missing. Are these the files of this data set?")
    if column_with_bad_text({column: item[column]}):
        raise BadRowError(column, "it is not valid Unicode. Save the file as UTF-8.")
    return str(item[column])


def _in_folder(folder: Path, split: str, on_hub: tuple[str, str]) -> list[Path]:
    """Files named after the split, or those of a copy of the training rows' repository."""
    patterns = [f"{split}.*", f"{split}-*", on_hub[1]]
    if split != "train" and split not in on_hub[1]:
        patterns.pop()
    found = ([file for file in sorted(folder.glob(pattern)) if file.suffix in SUFFIXES] for pattern in patterns)
    files = next(filter(None, found), [])
    return [file for file in files if file.suffix == files[0].suffix]


def _splits(repository: str, folder: str) -> dict[str, tuple[str, str]]:
    return {split: (repository, f"{folder}/{split}-*.parquet") for split in ("train", "test")}


DATA_SETS = {
    "gsm8k": DataSet(
        "openai/gsm8k",
        _splits("openai/gsm8k", "main"),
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
        BOXED,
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
        BOXED,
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
