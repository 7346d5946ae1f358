"""Store the episodes of the buffer in a checkpoint, as a NumPy archive that holds no pickle."""

import base64
import io
import json
import zipfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import first_line
from config.log import log
from config.secrets import KnownSecrets
from rollout.batch import Batch, Prompt, objects
from rollout.chat.trace import Trace
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.kept_sets import kept_set_arrays, with_stored_kept_sets
from trainer.storage.routed_experts import routed_expert_arrays, with_stored_experts

BUFFER = "buffer.npz"
COLUMNS = ("ids", "lengths", "finish", "token_ids", "mask", "sampler_log_probs", "weight_versions")
AGENT_COLUMNS = ("restarts", "forks", "turn_rewards")


def write_buffer(episodes: list[Batch], folder: Path) -> None:
    """Write the episodes into a checkpoint's folder.

    If that fails, they start again after a resume.
    """
    file = folder / BUFFER
    try:
        file.unlink(missing_ok=True)  # An attempt that was rewound may have left one.
        if episodes:
            folder.mkdir(parents=True, exist_ok=True)
            np.savez(
                file, **_arrays(Batch.concat(rows.with_columns(texts=None) for rows in episodes))
            )
    except OSError as error:
        log.warning("warning: %s could not be written: %s", file, error)
        with suppress(OSError):
            file.unlink()


def read_buffer(checkpoint: Checkpoint) -> Batch | None:
    """Return the episodes that a checkpoint holds, with empty prompts.

    Formats 1 and 2 have them in the record.
    """
    inline, file = checkpoint.record.progress.backlog.responses, checkpoint.folder / BUFFER
    if not (inline or file.exists()):
        return None
    try:
        with np.load(io.BytesIO(base64.b64decode(inline)) if inline else file) as archive:
            batch = Batch(
                {},
                **{name: archive[name] for name in (*COLUMNS, *AGENT_COLUMNS) if name in archive},
            )
            batch = with_stored_kept_sets(with_stored_experts(batch, archive), archive)
            if "traces" in archive:
                traces = list(map(_trace_of, json.loads(archive["traces"].item())))
                batch = batch.with_columns(
                    traces=objects(traces), images=objects([()] * len(traces))
                )
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        log.warning(
            "warning: %s cannot be read (%s), so its episodes start again.", file, first_line(error)
        )
        return None
    return batch.with_columns(
        prompts={group_id: Prompt(group_id, np.zeros(0)) for group_id in batch.groups.tolist()}
    )


def _arrays(batch: Batch) -> dict[str, Any]:
    arrays = {}
    if batch.traces is not None:
        # Pixels would make the file large, so an episode that has shown images starts again.
        secrets, rows = KnownSecrets(), zip(batch.traces, batch.images, strict=True)
        stored = [None if images else _as_json(trace, secrets) for trace, images in rows]
        batch = batch.take([row for row, text in enumerate(stored) if text])
        arrays["traces"] = np.array(f"[{','.join(filter(None, stored))}]".encode())
    return (
        arrays
        | routed_expert_arrays(batch)
        | kept_set_arrays(batch)
        | {
            name: column
            for name in (*COLUMNS, *AGENT_COLUMNS)
            if (column := getattr(batch, name)) is not None
        }
    )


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
