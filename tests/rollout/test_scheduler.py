from collections import Counter

import numpy as np

from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode, SingleTurnRequests
from rollout.scheduler import Scheduler, StopPolicy


def test_under_dynamic_dispatch_a_replica_claims_all_groups_that_fit_at_once():
    episodes = [Episode(Prompt(group_id, np.arange(3)), sample) for group_id in range(10) for sample in range(2)]
    counts = Counter()

    def counter(name, amount):
        counts[name] += amount
        return counts[name]

    replicas = [
        Scheduler(SingleTurnRequests(Sampling(1), "test"), episodes, StopPolicy(max_in_flight=8), counter)
        for _ in range(3)
    ]
    claimed = [[request.id for request in scheduler.next_requests(engine_is_idle=True)] for scheduler in replicas]
    assert claimed == [[episode.id for episode in episodes[start : start + 8]] for start in (0, 8, 16)]
