from collections import Counter

import numpy as np

from rollout.batch import Prompt
from rollout.engine import Sampling
from rollout.episodes import Episode, SingleTurns
from rollout.loop import Dealer, Terms


def test_under_dynamic_dispatch_a_replica_claims_all_groups_that_fit_at_once():
    episodes, counts = [Episode(Prompt(draw, np.arange(3)), n) for draw in range(10) for n in range(2)], Counter()

    def tally(name, amount):
        counts[name] += amount
        return counts[name]

    replicas = [Dealer(SingleTurns(Sampling(1), "test"), episodes, Terms(room=8), tally) for _ in range(3)]
    claimed = [[request.id for request in dealer.orders(engine_is_idle=True)] for dealer in replicas]
    assert claimed == [[episode.id for episode in episodes[start : start + 8]] for start in (0, 8, 16)]
