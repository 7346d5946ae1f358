"""Store the episodes of the buffer in a checkpoint, as a NumPy archive that holds no pickle."""

import base64
import io
import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from config.secrets import KnownSecrets
from rollout.batch import Batch, Prompt, objects
from rollout.chat.trace import Trace
from trainer.storage.archives import row_arrays, warning_if_damaged, with_row_arrays, write_optional
from trainer.storage.checkpoint import Checkpoint

BUFFER = "buffer.npz"
COLUMNS = (
    "ids",
    "lengths",
    "finish",
    "token_ids",
    "mask",
    "sampler_log_probs",
    "sampler_top_ids",
    "sampler_top_log_probs",
    "weight_versions",
    "restarts",
    "forks",
    "turn_rewards",
)


def write_buffer(episodes: list[Batch], folder: Path) -> None:
    """Write the episodes into a checkpoint's folder. Without them, a resume starts them again."""
    without_texts = [rows.with_columns(texts=None) for rows in episodes]
    write_optional(folder / BUFFER, _arrays(Batch.concat(without_texts)) if episodes else {})


def read_buffer(checkpoint: Checkpoint) -> Batch | None:
    """Return the episodes that a checkpoint holds, with empty prompts."""
    file = checkpoint.folder / BUFFER
    inline = checkpoint.record.progress.backlog.responses
    if inline or file.exists():
        with (
            warning_if_damaged(file, "its episodes start again"),
            np.load(io.BytesIO(base64.b64decode(inline)) if inline else file) as archive,
        ):
            return _batch(archive)
    return None


def _arrays(batch: Batch) -> dict[str, Any]:
    arrays = {}
    if batch.traces is not None:
        secrets = KnownSecrets()
        # Pixels would make the file large, so an episode that has shown images starts again.
        stored = [
            None if images else _as_json(trace, secrets)
            for trace, images in zip(batch.traces, batch.images, strict=True)
        ]
        batch = batch.take([row for row, text in enumerate(stored) if text])
        arrays["traces"] = np.array(f"[{','.join(filter(None, stored))}]".encode())
    return arrays | row_arrays(batch, COLUMNS)


def _batch(archive: Any) -> Batch:
    columns = {name: archive[name] for name in COLUMNS if name in archive}
    if "traces" in archive:
        traces = list(map(_trace_of, json.loads(archive["traces"].item())))
        columns |= {"traces": objects(traces), "images": objects([()] * len(traces))}
    batch = with_row_arrays(Batch({}, **columns), archive)
    prompts = {group_id: Prompt(group_id, np.zeros(0)) for group_id in batch.groups.tolist()}
    return batch.with_columns(prompts=prompts)


def _trace_of(fields: dict[str, Any]) -> Trace:
    counters: dict[str, Any] = {
        name: Counter(fields.get(name, {})) for name in ("faults", "counts")
    }
    return Trace(**fields | counters)


def _as_json(trace: Trace, secrets: KnownSecrets) -> str | None:
    """Return None for an episode that had better start again.

    That is one that met an outage, holds a secret, or has fields that JSON would change. Any other
    failure is a loss, which a resume must not turn into a second try.
    """
    try:
        text = json.dumps(vars(trace))
    except (TypeError, ValueError):
        return None
    is_unfit = trace.is_outage or secrets.found_in(text) or json.loads(text) != vars(trace)
    return None if is_unfit else text
