"""Partial rollouts: more groups are in flight than a step needs, and the slow ones are finished under later weights."""

import base64
import io
import math

import numpy as np

from config.schema import Config
from rollout.batch import SAMPLE_BITS, Batch, Finish
from rollout.episodes import Transcript, columns_of
from rollout.scheduler import StopPolicy
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.episodes.sampler import Sampler
from trainer.episodes.source import Source
from trainer.monitoring.meter import Meter
from trainer.storage.checkpoint import Backlog


class PartialRolloutSource(Source):
    def __init__(
        self, config: Config, sampler: Sampler, prompts: PromptSet, order: PromptOrder, backlog: Backlog
    ) -> None:
        super().__init__(config, sampler, prompts, order)
        self.backlog = backlog

    def _episodes(self, meter: Meter) -> Batch:
        size, partial = self._config.data.train_batch_size, self._config.rollout.partial
        ages = {group_id: age + 1 for group_id, age in zip(self.backlog.draws, self.backlog.ages, strict=True)}
        # Nothing is begun that the run would end without.
        in_flight = min(
            math.ceil(size * partial.over_sampling) if partial.enable else size, len(ages) + self.order.left
        )
        rows = {group_id: self.order.row(group_id) for group_id in ages} | self.order.take(
            max(0, in_flight - len(ages))
        )
        due = frozenset(
            group_id for group_id, age in ages.items() if age >= partial.max_staleness or not partial.enable
        )
        so_far, terms = _of_text(self.backlog.responses), StopPolicy(enough=min(size, len(rows)), due=due)
        batch = self._sampler.generate(self.prompts, rows, self._config.rollout, meter, terms=terms, so_far=so_far)
        complete = sorted({*batch.prompts} - {*batch.groups[batch.finish == Finish.PAUSED].tolist()})
        chosen = complete[: max(size, len(due))]  # The oldest, and so all that are due.
        left = [group_id for group_id in rows if group_id not in chosen]
        is_chosen = np.isin(batch.groups, chosen)
        # A group that no replica took this time keeps what it had.
        now = transcripts_of(batch.take(~is_chosen))
        kept = {row: one for row, one in (so_far | now).items() if row >> SAMPLE_BITS in left}
        self.backlog = Backlog(left, [ages.get(group_id, 0) for group_id in left], _text(kept))
        before = sum(len(one.token_ids) for row, one in so_far.items() if row >> SAMPLE_BITS in batch.prompts)
        meter |= {
            "partial/generated_tokens": len(batch.token_ids) - before,
            "partial/groups_put_off": len(left),
            "partial/max_staleness": max(ages.get(group_id, 0) for group_id in chosen),
        }
        return self._sampler.score(batch.take(is_chosen), self.prompts, meter)


def transcripts_of(batch: Batch) -> dict[int, Transcript]:
    columns = (
        batch.split(column) for column in (batch.token_ids, batch.mask, batch.sampler_log_probs, batch.weight_versions)
    )
    return {
        row: Transcript(ids.tolist(), mask.tolist(), log_probs.tolist(), Finish(finish), versions.tolist())
        for row, finish, ids, mask, log_probs, versions in zip(batch.ids.tolist(), batch.finish, *columns, strict=True)
    }


def _text(transcripts: dict[int, Transcript]) -> str:
    """NumPy's archive in base64, which the checkpoint's record can hold."""
    own = transcripts.values()
    np.savez(
        file := io.BytesIO(),
        ids=np.array(list(transcripts), dtype=np.int64),
        weight_versions=np.array([version for one in own for version in one.earlier_versions], dtype=np.int32),
        **columns_of(own),
    )
    return base64.b64encode(file.getvalue()).decode()


def _of_text(text: str) -> dict[int, Transcript]:
    if not text:
        return {}
    return transcripts_of(Batch({}, **np.load(io.BytesIO(base64.b64decode(text)))))
