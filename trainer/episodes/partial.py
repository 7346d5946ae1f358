"""Partial rollouts: more groups are in flight than a step needs, and the slow ones are finished under later weights."""

import math

import numpy as np

from rollout.batch import Batch, Finish
from rollout.scheduler import StopPolicy
from trainer.episodes.backlog import backlog_of, of_groups, responses_of, transcripts_of
from trainer.episodes.source import RolloutSource
from trainer.monitoring.meter import Meter


class PartialRolloutSource(RolloutSource):
    """A source that stops generating once a batch of groups is complete, and keeps the rest in its `backlog`."""

    def _episodes(self, meter: Meter) -> Batch:
        settings = self.sampler.settings
        size, partial = settings.data.train_batch_size, settings.rollout.partial
        ages = {group_id: age + 1 for group_id, age in zip(self.backlog.draws, self.backlog.ages, strict=True)}
        due = frozenset(group_id for group_id, age in ages.items() if age >= partial.max_staleness)
        # No group is started that the run would end without.
        new = max(0, min(math.ceil(size * partial.over_sampling) - len(ages), self.order.prompts_left))
        rows = dict(zip(self.backlog.draws, self.backlog.rows, strict=True)) | self.order.take(
            new if ages else max(new, size)
        )
        started = responses_of(self.backlog)
        policy = StopPolicy(min_complete_groups=min(size, len(rows)), required_groups=due)
        batch = self.sampler.generate(self.prompts, rows, settings.rollout, meter, policy=policy, started=started)
        complete = sorted({*batch.prompts} - {*batch.groups[batch.finish == Finish.PAUSED].tolist()})
        chosen = complete[: max(size, len(due))]  # These are the oldest, and so include all that are due.
        deferred = {group_id: row for group_id, row in rows.items() if group_id not in chosen}
        is_chosen = np.isin(batch.groups, chosen)
        # A group that no replica took this time keeps what it had.
        self.backlog = backlog_of(deferred, ages, started | transcripts_of(batch.take(~is_chosen)), self.prompts)
        earlier_tokens = sum(len(response.token_ids) for response in of_groups(started, batch.prompts).values())
        meter |= {
            "partial/generated_tokens": len(batch.token_ids) - earlier_tokens,
            "partial/groups_put_off": len(deferred),
            "partial/max_staleness": max(ages.get(group_id, 0) for group_id in chosen),
        }
        return self.sampler.score(batch.take(is_chosen), self.prompts, meter)
