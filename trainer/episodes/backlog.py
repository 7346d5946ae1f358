"""Describe the buffer's groups for a checkpoint, and recognise their prompts after a resume.

No response goes on under another prompt than its own.
"""

from collections.abc import Collection
from dataclasses import replace
from hashlib import blake2b

import numpy as np

from config.log import log
from config.schema import Config
from rollout.batch import SAMPLE_BITS, Batch
from rollout.chat.trace import with_texts
from trainer.curriculum.base import Curriculum, Group
from trainer.curriculum.order import Order
from trainer.data.identity import IDENTITY, locate
from trainer.data.prompts import PromptSet
from trainer.episodes.buffer import Buffer
from trainer.storage.budget_file import read_budget
from trainer.storage.buffer_file import read_buffer
from trainer.storage.checkpoint import Backlog, Checkpoint, Progress
from trainer.storage.snapshot import Snapshot


def snapshot_of(buffer: Buffer, curriculum: Curriculum, prompts: PromptSet) -> Snapshot:
    """Return what a run would go on from after the buffer's step."""
    groups = buffer.groups.values()
    rows = [group.row for group in groups]
    backlog = Backlog(
        draws=list(buffer.groups),
        ages=[buffer.step - group.started for group in groups],
        rows=rows,
        prompts=_keys(prompts, rows, [group.prompt.token_ids.tolist() for group in groups]),
        versions=buffer.versions_in_use(),
        sizes=[group.size for group in groups],
    )
    episodes = [row for group in groups for row in (group.ended | group.paused).values()]
    return Snapshot.of(buffer.step, episodes, backlog=backlog, **curriculum.state_dict())


def restored_groups(progress: Progress) -> list[Group]:
    backlog = progress.backlog
    started = [progress.step - age for age in backlog.ages]
    return list(map(Group, backlog.draws, backlog.rows, backlog.sizes, started))


def read_snapshot(
    checkpoint: Checkpoint, config: Config, prompts: PromptSet, changes: Collection[str] = ()
) -> Snapshot:
    """Return a checkpoint's state, without what `changes` to the data or settings have voided."""
    progress = checkpoint.record.progress
    has_other_rows = "the training data" in changes
    has_other_class = "data.sampler.class_name" in changes
    has_sampler = config.data.sampler.class_path and progress.sampler_state
    if has_sampler and (has_other_rows or has_other_class):
        log.warning(
            "warning: The sampler starts afresh, since its state belongs to other rows or another "
            "class."
        )
        progress = replace(progress, sampler_state="")
    budget = read_budget(checkpoint.folder) if config.algorithm.rollout_budget.enable else None
    if budget and (has_other_rows or len(budget.rows) != len(prompts)):
        log.warning(
            "warning: The rollout budget starts afresh, since its memory belongs to other rows."
        )
        budget = None
    if not progress.backlog.draws:
        return Snapshot(progress, [], budget)
    backlog, unchanged = _backlog_today(progress, config, prompts)
    stored = _usable(read_buffer(checkpoint), unchanged, config)
    episodes = [with_texts(rows, prompts.tokenizer) for rows in stored]
    return Snapshot(replace(progress, backlog=backlog), episodes, budget)


def _backlog_today(
    progress: Progress, config: Config, prompts: PromptSet
) -> tuple[Backlog, list[int]]:
    """Return the groups that still have a row, and the ids of those whose prompt is the same."""
    stored = progress.backlog
    rows = _rows_today(progress, config, prompts)
    token_ids = prompts.encode([prompts[row] for row in rows.values()])
    keys = dict(zip(rows, _keys(prompts, list(rows.values()), token_ids), strict=True))
    before = dict(zip(stored.draws, stored.prompts, strict=True)) if stored.prompts else keys
    unchanged = [group_id for group_id, key in keys.items() if key == before[group_id]]
    if len(unchanged) < len(before):
        log.warning(
            f"warning: Of {len(before)} paused groups, {len(before) - len(rows)} are dropped since "
            f"their rows are gone, and {len(rows) - len(unchanged)} start again under a changed "
            "prompt."
        )
    is_corrected = config.correction.rollout_is or config.correction.bypass_mode
    is_corrected = is_corrected or config.actor.policy_loss.centers_scores
    if rows and not config.mode.max_staleness and not is_corrected:
        log.warning(
            f"note: The checkpoint holds {len(rows)} groups from older weights, which are trained "
            "on first. To correct for that, set algorithm.rollout_correction.rollout_is=token."
        )
    ages = dict(zip(stored.draws, stored.ages, strict=True))
    # Only the rollout budget would let a small group grow.
    keeps_sizes = config.algorithm.rollout_budget.enable
    sizes = dict(zip(stored.draws, stored.sizes, strict=False)) if keeps_sizes else {}
    full_size = config.rollout.n
    fitted = Backlog(
        draws=list(rows),
        ages=[ages[group_id] for group_id in rows],
        rows=list(rows.values()),
        prompts=list(keys.values()),
        versions=stored.versions,
        sizes=[min(full_size, sizes.get(group_id, full_size)) for group_id in rows],
    )
    return fitted, unchanged


def _rows_today(progress: Progress, config: Config, prompts: PromptSet) -> dict[int, int]:
    """Return the row of each group that still has one.

    If the backlog does not know its rows, they follow from the order of today's data.
    """
    backlog = progress.backlog
    if not backlog.prompts:
        order = Order(prompts, config.data, config.trainer, config.rollout.n, progress)
        return {group_id: order.row(group_id) for group_id in backlog.draws}
    identities = bytes.fromhex("".join(key.partition(":")[0] for key in backlog.prompts))
    rows = locate(np.frombuffer(identities, IDENTITY), prompts.identities(), distinct=False)
    found = zip(backlog.draws, rows, strict=True)
    return {group_id: row for group_id, row in found if row is not None}


def _usable(episodes: Batch | None, group_ids: list[int], config: Config) -> list[Batch]:
    """Return the stored episodes of these groups that this run could have sampled itself."""
    if not episodes or (episodes.traces is not None) != config.rollout.has_agents:
        return []
    if not config.actor.policy_loss.centers_scores:
        episodes = episodes.with_columns(sampler_top_ids=None, sampler_top_log_probs=None)
    elif episodes.sampler_top_ids is None:
        return []
    samples = episodes.ids - (episodes.groups << SAMPLE_BITS)
    is_wanted = np.isin(episodes.groups, group_ids) & (samples < config.rollout.n)
    fits = episodes.response_lengths <= config.data.max_response_length
    return [episodes.take(is_wanted & fits)]


def _keys(prompts: PromptSet, rows: list[int], token_ids: list[list[int]]) -> list[str]:
    """Return the identity of each row, with a digest of its prompt's tokens."""
    digests = (blake2b(str(ids).encode(), digest_size=8).hexdigest() for ids in token_ids)
    pairs = zip(prompts.identities(rows), digests, strict=True)
    return [f"{identity.tobytes().hex()}:{digest}" for identity, digest in pairs]
