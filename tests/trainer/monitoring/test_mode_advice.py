"""The advice on runs whose timings are worked by hand.

`benchmarks.schedule` measures how close it comes.
"""

from dataclasses import replace

import pytest

from config.show import default_settings
from tests.support.launches import ROLLOUT
from trainer.monitoring.mode_advice import Layout, mode_advice, step_model

SETTINGS = default_settings({}) | {"data.train_batch_size": 64, f"{ROLLOUT}.n": 8}


def sync_run(longest, steps=4):
    """Eight replicas sample 512 responses of 1,000 tokens on average.

    A step takes 10 ms, and 0.1 ms a sequence.
    """
    busy_s = longest * 0.01 + 64_000 * 0.0001
    step = {
        "perf/engine/busy_s": busy_s,
        "perf/engine/steps": longest,
        "perf/engine/tokens": 64_000,
        "perf/engine/token_latency_s": 0.01,
        "perf/engine/replicas": 8,
        "perf/devices": 8,
        "response_length/max": longest,
        "timing_s/update_actor": 10,
        "timing_s/update_weights": 1,
    }
    return {
        name: dict.fromkeys(range(1, steps + 1), value) for name, value in step.items()
    }, busy_s + 11


def test_the_model_gives_back_the_time_of_a_run_on_one_replica():
    metrics, seconds = sync_run(longest=16_000)
    model, layout = step_model(SETTINGS, metrics)
    alone = replace(model, devices=1, episodes=64, tokens=64_000, training_device_s=10)
    assert (layout, alone.step_seconds(layout)) == (Layout("sync"), pytest.approx(seconds))
    assert model.step_seconds(layout) > seconds, (
        "the slowest of eight replicas has more than its share"
    )


def test_a_long_tail_asks_for_an_asynchronous_mode_and_equal_lengths_do_not():
    [advice] = mode_advice(SETTINGS, sync_run(longest=16_000)[0])
    assert "_async" in advice and "times as fast" in advice
    [advice] = mode_advice(SETTINGS | {f"{ROLLOUT}.max_num_seqs": 64}, sync_run(longest=1000)[0])
    assert "no other mode or split of the 8 device(s)" in advice


def test_the_split_follows_the_work_and_the_size_of_a_replica():
    model = replace(
        step_model(SETTINGS, sync_run(longest=1000)[0])[0], replica_size=2, most_sequences=16
    )
    splits = [layout for layout in model.layouts() if layout.generating]
    assert [layout.generating for layout in splits] == [2, 4, 6]
    best = [
        min(splits, key=replace(model, training_device_s=work).step_seconds).generating
        for work in (10, 10_000)
    ]
    assert best == [6, 2]


def test_a_short_run_or_one_of_an_earlier_release_gets_no_advice():
    assert [*mode_advice(SETTINGS, sync_run(1000, steps=2)[0]), *mode_advice(SETTINGS, {})] == []
