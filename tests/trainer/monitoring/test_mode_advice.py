"""The advice on runs whose timings are worked by hand.

`benchmarks.schedule` measures how close it comes.
"""

import pytest

from config.show import default_settings
from tests.support.launches import ROLLOUT
from trainer.monitoring.mode_advice import mode_advice, step_seconds

SETTINGS = default_settings({}) | {"data.train_batch_size": 64, f"{ROLLOUT}.n": 8}


def sync_run(longest, steps=4, replicas=8, update_s=10):
    """Each replica samples 64 responses of 1,000 tokens on average.

    A step takes 10 ms, and 0.1 ms a sequence.
    """
    step = {
        "perf/engine/busy_s": longest * 0.01 + 64_000 * 0.0001,
        "perf/engine/steps": longest,
        "perf/engine/tokens": 64_000,
        "perf/engine/token_latency_s": 0.01,
        "perf/engine/replicas": replicas,
        "perf/devices": replicas,
        "response_length/max": longest,
        "timing_s/update_actor": update_s,
        "timing_s/update_weights": 1,
    }
    return {name: dict.fromkeys(range(1, steps + 1), value) for name, value in step.items()}


def test_the_model_gives_back_the_time_of_a_run_on_one_replica():
    seconds = 160 + 6.4 + 10 + 1
    alone = step_seconds(SETTINGS | {"data.train_batch_size": 8}, sync_run(16_000, replicas=1))
    assert alone["sync", 0] == pytest.approx(seconds)
    # The slowest of eight replicas has more than its share.
    assert step_seconds(SETTINGS, sync_run(16_000))["sync", 0] > seconds + 1


def test_a_long_tail_asks_for_an_asynchronous_mode_and_equal_lengths_do_not():
    [advice] = mode_advice(SETTINGS, sync_run(longest=16_000))
    assert "_async" in advice and "times as fast" in advice
    [advice] = mode_advice(SETTINGS | {f"{ROLLOUT}.max_num_seqs": 64}, sync_run(longest=1000))
    assert "no other mode or split of the 8 device(s)" in advice


@pytest.mark.parametrize(("update_s", "generating"), [(1, 6), (1000, 2)])
def test_the_split_follows_the_work_and_the_size_of_a_replica(update_s, generating):
    sizes = {f"{ROLLOUT}.tensor_model_parallel_size": 2, f"{ROLLOUT}.max_num_seqs": 16}
    metrics = sync_run(longest=1000, replicas=4, update_s=update_s)
    metrics["perf/devices"] = dict.fromkeys(metrics["perf/devices"], 8)
    times = step_seconds(SETTINGS | sizes, metrics)
    splits = {count: seconds for (_, count), seconds in times.items() if count}
    assert list(splits) == [2, 4, 6]
    assert min(splits, key=splits.get) == generating


def test_a_short_run_or_one_of_an_earlier_release_gets_no_advice():
    assert [*mode_advice(SETTINGS, sync_run(1000, steps=2)), *mode_advice(SETTINGS, {})] == []
