"""Store the groups that a step has put off, and recognise their prompts after a resume."""

import base64
import io
from collections.abc import Container
from hashlib import blake2b

import numpy as np

from config.log import log
from rollout.batch import SAMPLE_BITS, Batch, Finish
from rollout.episodes import Transcript, columns_of
from trainer.data.identity import IDENTITY, locate
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.storage.checkpoint import Backlog

Transcripts = dict[int, Transcript]
"""The responses so far, by the id of their episode."""


def backlog_of(rows: dict[int, int], ages: dict[int, int], responses: Transcripts, prompts: PromptSet) -> Backlog:
    """Return the backlog of these groups. `rows` maps each group's id to its row."""
    kept = _encode(of_groups(responses, rows))
    keys = _prompt_keys(prompts, list(rows.values()))
    return Backlog(list(rows), [ages.get(group_id, 0) for group_id in rows], kept, list(rows.values()), keys)


def after_resume(backlog: Backlog, prompts: PromptSet, order: PromptOrder) -> Backlog:
    """Return a checkpoint's backlog for today's data. No response goes on under another prompt than its own."""
    ages, responses = dict(zip(backlog.draws, backlog.ages, strict=True)), responses_of(backlog)
    if not backlog.prompts:
        return (
            backlog_of({group_id: order.row(group_id) for group_id in ages}, ages, responses, prompts)
            if ages
            else backlog
        )
    keys = dict(zip(backlog.draws, (key.split(":") for key in backlog.prompts), strict=True))
    wanted = np.frombuffer(bytes.fromhex("".join(identity for identity, _ in keys.values())), IDENTITY)
    found = zip(keys, locate(wanted, prompts.identities(), distinct=False), strict=True)
    rows = {group_id: row for group_id, row in found if row is not None}
    now = zip(rows, _prompt_keys(prompts, list(rows.values())), strict=True)
    unchanged = [group_id for group_id, key in now if key.endswith(keys[group_id][1])]
    if len(unchanged) < len(keys):
        text = (
            "Of %d paused groups, %d are dropped since their rows are gone, and %d start again under a changed prompt."
        )
        log.warning(f"warning: {text}", len(keys), len(keys) - len(rows), len(rows) - len(unchanged))
    return backlog_of(rows, ages, of_groups(responses, unchanged), prompts)


def _prompt_keys(prompts: PromptSet, rows: list[int]) -> list[str]:
    encoded = prompts.encode([prompts[row] for row in rows])
    return [
        f"{identity.tobytes().hex()}:{blake2b(str(ids).encode(), digest_size=8).hexdigest()}"
        for identity, ids in zip(prompts.identities(rows), encoded, strict=True)
    ]


def transcripts_of(batch: Batch) -> Transcripts:
    """Return the responses of a batch."""
    columns = map(batch.split, (batch.token_ids, batch.mask, batch.sampler_log_probs, batch.weight_versions))
    return {
        row: Transcript(ids.tolist(), mask.tolist(), log_probs.tolist(), Finish(finish), versions.tolist())
        for row, finish, ids, mask, log_probs, versions in zip(batch.ids.tolist(), batch.finish, *columns, strict=True)
    }


def of_groups(transcripts: Transcripts, group_ids: Container[int]) -> Transcripts:
    """Return the responses that belong to these groups."""
    return {row: response for row, response in transcripts.items() if row >> SAMPLE_BITS in group_ids}


def _encode(transcripts: Transcripts) -> str:
    """Return a NumPy archive in base64, which a checkpoint's JSON record can hold."""
    responses, file = transcripts.values(), io.BytesIO()
    ids = np.array(list(transcripts), dtype=np.int64)
    versions = np.array([version for response in responses for version in response.earlier_versions], dtype=np.int32)
    np.savez(file, ids=ids, weight_versions=versions, **columns_of(responses))
    return base64.b64encode(file.getvalue()).decode()


def responses_of(backlog: Backlog) -> Transcripts:
    """Return what the backlog's groups have generated so far."""
    if not backlog.responses:
        return {}
    return transcripts_of(Batch({}, **np.load(io.BytesIO(base64.b64decode(backlog.responses)))))
