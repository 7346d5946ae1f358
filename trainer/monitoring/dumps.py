"""Write episodes as text records, for JSON Lines files and for loggers."""

import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from config.log import log
from config.system.json_values import to_json_value
from rollout.batch import Batch
from trainer.data.prompts import PromptSet

Record = dict[str, Any]


def records(batch: Batch, prompts: PromptSet, **common: Any) -> Iterator[Record]:
    """Yield each episode's prompt, response, score and reward fields under verl's names, with `common` added."""
    texts = prompts.tokenizer.decode([prompt.token_ids for prompt in batch.prompts.values()])
    inputs = dict(zip(batch.prompts, texts, strict=True))
    examples = {group_id: prompts[prompt.row] for group_id, prompt in batch.prompts.items()}
    for row, group_id in enumerate(batch.groups.tolist()):
        fields = {name: column[row] for name, column in batch.extras.items() if column[row] is not None}
        yield {
            "score": batch.scores[row],
            **fields,
            "input": inputs[group_id],
            "output": batch.texts[row],
            "gts": examples[group_id].ground_truth,
            "data_source": examples[group_id].data_source,
            **common,
        }


def dump(rows: Iterable[Record], folder: str, step: int) -> None:
    """Write records to `<folder>/<step>.jsonl`. A failure only logs a warning."""
    file = Path(folder).expanduser() / f"{step}.jsonl"
    try:
        write_lines(rows, file, "w")
    except OSError as error:
        log.warning("%s cannot be written (%s). Training goes on.", file, error.strerror)


def write_lines(rows: Iterable[Record], file: Path, mode: str) -> None:
    """Write or append records to a JSON Lines file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(json.dumps(finite(to_json_value(row)), ensure_ascii=False) + "\n" for row in rows)


def finite(value: Any) -> Any:
    """Return `value` with None in place of each NaN or infinity, which JSON cannot hold."""
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
