"""Partial rollouts: more groups are in flight than a step needs, and the slow ones are finished under later weights."""

import base64
import io
import math
from collections.abc import Container

import numpy as np

from rollout.batch import SAMPLE_BITS, Batch, Finish
from rollout.episodes import Transcript, columns_of
from rollout.scheduler import StopPolicy
from trainer.episodes.source import RolloutSource
from trainer.monitoring.meter import Meter
from trainer.storage.checkpoint import Backlog

Transcripts = dict[int, Transcript]
"""The responses so far, by the id of their episode."""


class PartialRolloutSource(RolloutSource):
    """A source that stops generating once a batch of groups is complete, and keeps the rest in its `backlog`.

    It also serves a run that is resumed without partial rollouts, whose first step finishes the backlog.
    """

    def _episodes(self, meter: Meter) -> Batch:
        settings = self.sampler.settings
        size, partial = settings.data.train_batch_size, settings.rollout.partial
        ages = {group_id: age + 1 for group_id, age in zip(self.backlog.draws, self.backlog.ages, strict=True)}
        due = frozenset(
            group_id for group_id, age in ages.items() if age >= partial.max_staleness or not partial.enable
        )
        wanted = math.ceil(size * partial.over_sampling) if partial.enable else size
        rows, started = self._rows_in_flight(list(ages), wanted), _decode(self.backlog.responses)
        policy = StopPolicy(min_complete_groups=min(size, len(rows)), required_groups=due)
        batch = self.sampler.generate(self.prompts, rows, settings.rollout, meter, policy=policy, started=started)
        complete = sorted({*batch.prompts} - {*batch.groups[batch.finish == Finish.PAUSED].tolist()})
        chosen = complete[: max(size, len(due))]  # These are the oldest, and so include all that are due.
        deferred = [group_id for group_id in rows if group_id not in chosen]
        is_chosen = np.isin(batch.groups, chosen)
        # A group that no replica took this time keeps what it had.
        kept = _of_groups(started | transcripts_of(batch.take(~is_chosen)), deferred)
        self.backlog = Backlog(deferred, [ages.get(group_id, 0) for group_id in deferred], _encode(kept))
        earlier_tokens = sum(len(response.token_ids) for response in _of_groups(started, batch.prompts).values())
        meter |= {
            "partial/generated_tokens": len(batch.token_ids) - earlier_tokens,
            "partial/groups_put_off": len(deferred),
            "partial/max_staleness": max(ages.get(group_id, 0) for group_id in chosen),
        }
        return self.sampler.score(batch.take(is_chosen), self.prompts, meter)

    def _rows_in_flight(self, backlog: list[int], wanted: int) -> dict[int, int]:
        """Return each group's row: those of the backlog, and then new ones, but none that the run would end without."""
        new = max(0, min(wanted - len(backlog), self.order.prompts_left))
        return {group_id: self.order.row(group_id) for group_id in backlog} | self.order.take(new)


def transcripts_of(batch: Batch) -> Transcripts:
    columns = map(batch.split, (batch.token_ids, batch.mask, batch.sampler_log_probs, batch.weight_versions))
    return {
        row: Transcript(ids.tolist(), mask.tolist(), log_probs.tolist(), Finish(finish), versions.tolist())
        for row, finish, ids, mask, log_probs, versions in zip(batch.ids.tolist(), batch.finish, *columns, strict=True)
    }


def _of_groups(transcripts: Transcripts, group_ids: Container[int]) -> Transcripts:
    return {row: response for row, response in transcripts.items() if row >> SAMPLE_BITS in group_ids}


def _encode(transcripts: Transcripts) -> str:
    """Return a NumPy archive in base64, which a checkpoint's JSON record can hold."""
    responses, file = transcripts.values(), io.BytesIO()
    ids = np.array(list(transcripts), dtype=np.int64)
    versions = np.array([version for response in responses for version in response.earlier_versions], dtype=np.int32)
    np.savez(file, ids=ids, weight_versions=versions, **columns_of(responses))
    return base64.b64encode(file.getvalue()).decode()


def _decode(text: str) -> Transcripts:
    if not text:
        return {}
    return transcripts_of(Batch({}, **np.load(io.BytesIO(base64.b64decode(text)))))
