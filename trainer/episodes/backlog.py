"""Describe the buffer's groups for a checkpoint, and recognise their prompts after a resume."""

import itertools
from hashlib import blake2b

import numpy as np

from config.log import log
from config.schema import Config
from rollout.batch import SAMPLE_BITS, Array, Batch
from trainer.data.identity import IDENTITY, locate
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.episodes.buffer import Group
from trainer.episodes.source import Snapshot
from trainer.storage.buffer_file import read_buffer
from trainer.storage.checkpoint import Backlog, Checkpoint


def backlog_of(groups: list[Group], step: int, versions: list[int], prompts: PromptSet) -> Backlog:
    """Return the record of the groups that are in the buffer after a step."""
    rows = [group.prompt.row for group in groups]
    keys = map(
        _prompt_key, prompts.identities(rows), (group.prompt.token_ids.tolist() for group in groups)
    )
    ages = [step - group.started for group in groups]
    sizes = [group.size for group in groups]
    return Backlog(
        [group.id for group in groups], ages, "", rows, list(keys), list(versions), sizes
    )


def after_resume(
    checkpoint: Checkpoint, config: Config, prompts: PromptSet, order: PromptOrder
) -> Snapshot:
    """Return a checkpoint's buffer for today's data.

    No response goes on under another prompt than its own.
    """
    progress = checkpoint.record.progress
    backlog = progress.backlog
    if not backlog.draws:
        return Snapshot(progress.prompts_drawn, sampler_state=progress.sampler_state)
    rows = _rows_today(backlog, prompts, order)
    encoded = prompts.encode([prompts[row] for row in rows.values()])
    keys = dict(
        zip(rows, map(_prompt_key, prompts.identities(list(rows.values())), encoded), strict=True)
    )
    before = dict(zip(backlog.draws, backlog.prompts, strict=True)) if backlog.prompts else keys
    unchanged = [group_id for group_id, key in keys.items() if key == before[group_id]]
    if len(unchanged) < len(before):
        gone, changed = len(before) - len(rows), len(rows) - len(unchanged)
        text = (
            f"{gone} are dropped since their rows are gone, and {changed} start again under a "
            "changed prompt"
        )
        log.warning("warning: Of %d paused groups, %s.", len(before), text)
    if (
        rows
        and not config.max_staleness
        and not (config.correction.rollout_is or config.correction.bypass_mode)
    ):
        log.warning(
            "note: The checkpoint holds %d groups from older weights, which are trained on first. "
            "To correct for that, set algorithm.rollout_correction.rollout_is=token.",
            len(rows),
        )
    remains = [group_id in rows for group_id in backlog.draws]
    ages, sizes = (
        list(itertools.compress(values, remains)) for values in (backlog.ages, backlog.sizes)
    )
    fitted = Backlog(
        list(rows), ages, "", list(rows.values()), list(keys.values()), backlog.versions, sizes
    )
    return Snapshot(
        progress.prompts_drawn,
        fitted,
        _usable(read_buffer(checkpoint), unchanged, config),
        progress.sampler_state,
    )


def _rows_today(backlog: Backlog, prompts: PromptSet, order: PromptOrder) -> dict[int, int]:
    """Return the row of each group that still has one. Format 1 did not store them."""
    if not backlog.prompts:
        return {group_id: order.row(group_id) for group_id in backlog.draws}
    wanted = np.frombuffer(
        bytes.fromhex("".join(key.partition(":")[0] for key in backlog.prompts)), IDENTITY
    )
    found = zip(backlog.draws, locate(wanted, prompts.identities(), distinct=False), strict=True)
    return {group_id: row for group_id, row in found if row is not None}


def _usable(episodes: Batch | None, group_ids: list[int], config: Config) -> list[Batch]:
    """Return the stored episodes of these groups that this run could have sampled itself."""
    if not episodes or (episodes.traces is not None) != config.rollout.has_agents:
        return []
    samples = episodes.ids - (episodes.groups << SAMPLE_BITS)
    fits = (samples < config.rollout.n) & (
        episodes.response_lengths <= config.data.max_response_length
    )
    return [episodes.take(np.isin(episodes.groups, group_ids) & fits)]


def _prompt_key(identity: Array, token_ids: list[int]) -> str:
    return (
        f"{identity.tobytes().hex()}:{blake2b(str(token_ids).encode(), digest_size=8).hexdigest()}"
    )
