"""Choose the groups of a step whose episodes are kept, and say why each was chosen."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from rollout.batch import Array, Batch
from rollout.groups import Groups
from trainer.monitoring.episodes.fields import Record
from trainer.monitoring.episodes.record import Describer

RANDOM_EPISODES, RANDOM_TOKENS = 128, 2**16
"""By default, the random groups hold at most about this much, counting their prompts."""
LONGEST_FIELD = 2000
FAILURE_KINDS = ("policy", "infrastructure")


def sampled_records(
    batch: Batch, trained: Batch | None, describer: Describer, count: int | None, seed: int
) -> Iterator[Record]:
    """Yield the records of `count` random groups and of the notable ones.

    The same `seed` draws the same groups from batches that have the same.
    """
    reasons: dict[int, list[str]] = defaultdict(list)
    for group_id in _random_groups(batch, count, seed):
        reasons[group_id].append("random")
    for group_id, reason in dict.fromkeys(_notable_groups(batch)):
        reasons[group_id].append(reason)
    chosen = batch.where(np.isin(batch.groups, list(reasons)))
    for record in describer.records(chosen, trained, LONGEST_FIELD):
        yield record | {"kept": reasons[record["group"]]}


def _random_groups(batch: Batch, count: int | None, seed: int) -> list[int]:
    group_ids = np.unique(batch.groups)
    if count is None:
        # The count follows from the whole batch. To stop once the drawn groups fill a budget would
        # favour those of some lengths, and bias every share that is read from them.
        share = min(RANDOM_EPISODES / len(batch), RANDOM_TOKENS / batch.unshared_lengths.sum())
        count = max(1, round(share * len(group_ids)))
    return np.random.default_rng(seed).permutation(group_ids)[:count].tolist()


def _notable_groups(batch: Batch) -> Iterator[tuple[int, str]]:
    """Yield each environment's groups with its best and worst episode, and with its failures."""
    groups = batch.groups
    is_scored = np.isfinite(batch.scores)
    # Among equal scores, reward hacking shows first in the one that is furthest above its group.
    lead = Groups(batch).centred(np.where(is_scored, batch.scores, 0))
    worst_first: Array = np.lexsort((lead, batch.scores))
    environments = np.array([batch.prompts[key].environment for key in groups.tolist()])
    kinds = batch.extras.get("failure_kind", np.full(len(batch), None))
    for name in dict.fromkeys(environments.tolist()):
        is_own = environments == name
        if len(ranked := worst_first[(is_own & is_scored)[worst_first]]):
            yield int(groups[ranked[-1]]), "best"
            yield int(groups[ranked[0]]), "worst"
        for kind in FAILURE_KINDS:
            for group_id in groups[is_own & (kinds == kind)][:1].tolist():
                yield group_id, "failure"
