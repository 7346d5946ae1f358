"""Write episodes as text records, for JSON Lines files and for loggers."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from config.log import warn_once
from config.secrets import KnownSecrets
from rollout.batch import Batch
from rollout.replies import PROMPT_END_TOKENS, opened_tags
from tandem_internal.json_values import to_json_value
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.transcripts import last_conversation, output_contexts, single_turn
from trainer.storage.atomic import replacing

Record = dict[str, Any]


def records(batch: Batch, rows: MixedRows, **common: Any) -> Iterator[Record]:
    """Yield each episode without secrets, with `common` added.

    The fields that verl's dumps have keep their names.
    """
    secrets = KnownSecrets()
    for row, description in enumerate(_descriptions(batch, rows)):
        own = description | common
        fields = {
            f"reward/{name}" if name in own else name: column[row]
            for name, column in batch.extras.items()
            if column[row] is not None
        }
        yield secrets.hide(to_json_value({"score": batch.scores[row], **fields, **own}))


def _descriptions(batch: Batch, data: MixedRows) -> Iterator[Record]:
    """Yield where each episode has come from, what was said in it, and how much is trained."""
    tokenizer, trained_tokens = data.tokenizer, batch.row_sums(batch.mask)
    examples = {key: data.of(prompt)[prompt.row] for key, prompt in batch.prompts.items()}
    decoded: dict[bytes, tuple[str, str]] = {}  # The rows of a group mostly share their context.
    rows = zip(batch.groups.tolist(), output_contexts(batch), strict=True)
    for row, (group_id, context) in enumerate(rows):
        if (key := context.tobytes()) not in decoded:
            opening = opened_tags(tokenizer.backend.decode(context[-PROMPT_END_TOKENS:]))
            decoded[key] = tokenizer.decode([context])[0], opening
        example, (text, opening) = examples[group_id], decoded[key]
        prompts = data.of(prompt := batch.prompts[group_id])
        description: Record = {"environment": prompt.environment} if prompt.environment else {}
        description |= {
            "input": text,
            "output": batch.texts[row],
            "gts": example.ground_truth,
            "data_source": example.data_source,
            "row": prompts.row_in_data(prompt.row),
            "place": example.location,
            "group": group_id,
            "trained_tokens": int(trained_tokens[row]),
        }
        trace = None if batch.traces is None else batch.traces[row]
        if trace and trace.exchanges:
            history = {"exchanges": trace.exchanges, "branches": trace.branches}
            yield description | last_conversation(trace) | history
        elif trace and not trace.replies:  # The model has seen nothing.
            yield description | {"input": "", "messages": [], "exchanges": [], "branches": []}
        else:
            asked = prompts.encoder.with_system_prompt(example.messages)
            yield description | single_turn(asked, batch.texts[row], opening)


def dump(rows: Iterable[Record], folder: str, step: int) -> None:
    """Write records to `<folder>/<step>.jsonl`, whole or not at all.

    A failure only logs a warning.
    """
    file = Path(folder).expanduser() / f"{step}.jsonl"
    with writing(str(file)), replacing(file) as partial:
        write_lines(rows, partial, "w")


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turn a failure to write into a warning, which is given once for each `what`."""
    try:
        yield
    except OSError as error:
        warn_once(
            what, "warning: %s cannot be written (%s). Training goes on.", what, error.strerror
        )


def write_lines(rows: Iterable[Record], file: Path, mode: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(json.dumps(finite(row), ensure_ascii=False) + "\n" for row in rows)


def finite(value: Any) -> Any:
    """Return `value` in JSON's types, with None for each NaN or infinity, which JSON lacks."""
    return json.loads(json.dumps(to_json_value(value)), parse_constant=lambda _: None)
