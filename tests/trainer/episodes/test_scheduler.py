"""What the scheduler promises in every mode, on engines whose responses have set lengths."""

import tempfile
import time
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import StopError
from config.failures import Failure
from tests.support.counting import CountingGroup, InstantRewards, Rows, counting_scheduler, stored
from tests.support.launches import ROLLOUT, config_with
from trainer.monitoring.meter import Meter

BASE = config_with(
    *(
        f"{ROLLOUT}.n=2",
        "trainer.total_epochs=1",
        "algorithm.adv_estimator=grpo",
        "data.shuffle=false",
    ),
    "custom_reward_function.path=unused.py",
)
THRESHOLD, STRATEGY = (
    f"trainer.v1.sampler.max_off_policy_{name}" for name in ("threshold", "strategy")
)
ASYNC = {"trainer.v1.trainer_mode": "colocate_async"}
SEPARATE = {"trainer.v1.trainer_mode": "separate_async"}
LEFT_OUT = [
    "filter_groups/evicted_samples",
    "filter_groups/surplus_samples",
    "off_policy/evicted_samples",
]
SYNC_MODES = st.fixed_dictionaries({f"{ROLLOUT}.dynamic_dispatch": st.booleans()})
PARTIAL_MODES = st.fixed_dictionaries(
    {
        f"{ROLLOUT}.partial.enable": st.just(True),
        f"{ROLLOUT}.partial.over_sampling": st.sampled_from([1.2, 2]),
        f"{ROLLOUT}.partial.max_staleness": st.integers(1, 3),
        f"{ROLLOUT}.dynamic_dispatch": st.booleans(),
    }
)


def async_modes(name):
    return st.fixed_dictionaries(
        {
            "trainer.v1.trainer_mode": st.just(name),
            f"trainer.v1.{name}.num_warmup_batches": st.sampled_from([0, 0.5, 1, 3]),
            THRESHOLD: st.sampled_from([1, 2, 4, None]),
            STRATEGY: st.sampled_from(["wait", "drop"]),
            f"{ROLLOUT}.max_num_seqs": st.sampled_from([2, 256]),
        }
    )


MODES = SYNC_MODES | PARTIAL_MODES | async_modes("colocate_async") | async_modes("separate_async")
LENGTHS = st.sampled_from([1, 2, 3, 5, 40])
SPEEDS = st.lists(st.integers(1, 7), min_size=1, max_size=3)


def steps_of(configs, rows, speeds, resumes=()):
    """Yield each step's batch and metrics. After those in `resumes`, only a checkpoint is left.

    The `speeds` also decide how far separate engines get during an update.
    """
    turns = sum(speeds) - 1
    group = CountingGroup(speeds)
    scheduler = counting_scheduler(configs[0], rows, group, background_turns=turns)
    while not scheduler.length.ends_at(scheduler.snapshot.progress):
        batch = scheduler.next(meter := Meter())
        progress = scheduler.snapshot.progress
        meter |= {"drawn": progress.prompts_drawn, "buffered": len(progress.backlog.draws)}
        yield batch, meter | scheduler.metrics(batch)
        if progress.step in resumes:
            with tempfile.TemporaryDirectory() as name:
                checkpoint = stored(scheduler.snapshot, Path(name))
                group = CountingGroup(speeds)
                scheduler = counting_scheduler(configs[-1], rows, group, checkpoint, turns)
        group.version = progress.step


def assert_whole(batch, rows):
    """Each response has all its tokens once, and each token the log-prob of its version."""
    for group_id, tokens in zip(batch.groups.tolist(), batch.split(batch.token_ids), strict=True):
        assert tokens.tolist() == list(
            range(rows[batch.prompts[group_id].row].extra_info["length"])
        )
    assert (batch.sampler_log_probs == -batch.weight_versions).all()


@settings(max_examples=80)
@given(
    st.lists(LENGTHS, min_size=8, max_size=24),
    st.integers(1, 4),
    MODES,
    SPEEDS,
    st.sets(st.integers(1, 6)),
)
def test_no_prompt_is_lost_starved_or_trained_twice(lengths, size, mode, speeds, resumes):
    config = BASE.with_values({"data.train_batch_size": size} | mode)
    rows = Rows((length, True) for length in lengths)
    steps = list(steps_of([config], rows, speeds, resumes))
    for version, (batch, meter) in enumerate(steps):
        assert_whole(batch, rows)
        worst = version - batch.weight_versions.min()
        assert len(batch) == 2 * size and worst <= config.mode.max_staleness
        assert meter.get("training/off_policy/trajectory_staleness_worst/max", 0) == worst
        assert meter["buffered"] + size <= config.mode.groups_in_flight
    trained = [group_id for batch, _ in steps for group_id in batch.prompts]
    dropped = sum(meter.get("training/off_policy/evicted_samples", 0) for _, meter in steps)
    assert len(set(trained)) == len(trained) == steps[-1][1]["drawn"] - dropped
    if mode.get(STRATEGY) != "drop":
        assert sorted(trained) == list(range(len(lengths) // size * size))


@settings(max_examples=50)
@given(
    st.lists(st.tuples(LENGTHS, st.booleans()), min_size=8, max_size=24),
    MODES,
    SPEEDS,
    st.sets(st.integers(1, 4)),
)
def test_each_prompt_is_trained_or_counted_as_filtered_once(pairs, mode, speeds, resumes):
    config = BASE.with_values(
        {"data.train_batch_size": 2, "algorithm.filter_groups.enable": True} | mode
    )
    rows = Rows([(3, True), (1, True), *pairs])
    steps = list(steps_of([config], rows, speeds, resumes))
    trained = [prompt for batch, _ in steps for prompt in batch.prompts.values()]
    left_out = sum(meter.get(f"training/{name}", 0) for _, meter in steps for name in LEFT_OUT)
    assert (
        len({prompt.group_id for prompt in trained})
        == len(trained)
        == steps[-1][1]["drawn"] - left_out
    )
    assert all(rows[prompt.row].ground_truth for prompt in trained) and not steps[-1][1]["buffered"]
    for version, (batch, _) in enumerate(steps):
        assert_whole(batch, rows)
        assert version - batch.weight_versions.min() <= config.mode.max_staleness


@given(st.lists(LENGTHS, min_size=12, max_size=24), MODES, MODES, SPEEDS)
def test_a_run_goes_on_in_another_mode(lengths, before, after, speeds):
    configs = [
        BASE.with_values({"data.train_batch_size": 3} | mode | {STRATEGY: "wait"})
        for mode in (before, after)
    ]
    rows = Rows((length, True) for length in lengths)
    batches = [batch for batch, _ in steps_of(configs, rows, speeds, resumes=[1])]
    for batch in batches:
        assert_whole(batch, rows)
    assert sorted(group_id for batch in batches for group_id in batch.prompts) == list(
        range(len(lengths) // 3 * 3)
    )


@pytest.mark.parametrize(
    ("strategy", "threshold", "expected"),
    [
        ("wait", 3, [1, 2, 0, 3, 4, 5]),
        ("wait", None, [1, 2, 3, 4, 5, 0]),
        ("drop", 3, [1, 2, 3, 4, 5]),
    ],
)
def test_a_slow_group_is_waited_for_only_when_it_is_due(strategy, threshold, expected):
    config = BASE.with_values(
        ASYNC | {"data.train_batch_size": 1, THRESHOLD: threshold, STRATEGY: strategy}
    )
    steps = list(steps_of([config], Rows([(400, True), *[(2, True)] * 5]), [5]))
    assert [int(batch.groups[0]) for batch, _ in steps] == expected
    if strategy == "drop":
        assert steps[3][1]["training/off_policy/evicted_samples_staleness/max"] == 4
    else:
        assert (
            steps[expected.index(0)][1]["training/off_policy/trajectory_spans/max"]
            == expected.index(0) + 1
        )


def test_a_paused_response_is_not_sampled_again_after_a_resume():
    config = BASE.with_values(ASYNC | {"data.train_batch_size": 1})
    _, (slow, _) = steps_of([config], Rows([(9, True), (4, True)]), [100], resumes=[1])
    assert slow.weight_versions.tolist() == ([0] * 4 + [1] * 5) * 2


def test_separate_engines_sample_the_next_batch_during_the_update():
    config = BASE.with_values(SEPARATE | {"data.train_batch_size": 1})
    group = CountingGroup([1])
    scheduler = counting_scheduler(config, Rows([(1, True), (9, True)]), group)
    scheduler.next(Meter())
    deadline = time.monotonic() + 30
    while group.engines[0].states and time.monotonic() < deadline:  # This is the update.
        time.sleep(0.001)
    group.version = 1
    batch = scheduler.next(Meter())
    scheduler.generator.stop_background()
    assert batch.weight_versions.tolist() == [0] * 18


def test_a_slow_replica_is_given_fewer_groups():
    config = BASE.with_values({"data.train_batch_size": 16, f"{ROLLOUT}.dynamic_dispatch": True})
    group = CountingGroup([100, 1])
    group.wait_for_any = lambda calls, _: calls
    counting_scheduler(config, Rows([(6, True)] * 16), group).next(Meter())
    assert [engine.steps for engine in group.engines] == [18, 6]


def test_each_episode_is_scored_once_and_before_the_longest_has_ended():
    group = CountingGroup([2])
    scheduler = counting_scheduler(
        BASE.with_values({"data.train_batch_size": 2}), Rows([(1, True), (9, True)]), group
    )
    pool, seen = scheduler.environments[""].rewards.reward_client, []
    group.wait_for_any = lambda calls, _: seen.append(pool.calls) or calls
    assert scheduler.next(Meter()).scores.tolist() == [0, 1, 0, 1]
    assert (seen, pool.calls) == ([0, 2, 2, 2, 2], 4)


@pytest.mark.parametrize("mode", [{}, ASYNC, SEPARATE])
def test_a_run_without_any_signal_stops(mode):
    config = BASE.with_values(
        mode | {"data.train_batch_size": 2, "algorithm.filter_groups.enable": True}
    )
    with pytest.raises(StopError, match=r"no group has any signal.*lately 0 on average"):
        list(steps_of([config], Rows([(2, False)] * 8), [3]))


def test_the_metrics_count_versions_in_steps():
    from rollout.batch import Batch
    from trainer.episodes.statistics import off_policy_metrics

    batch = Batch.of_rows([([1], [1, 2, 3]), ([1], []), ([1], [4])])
    metrics = off_policy_metrics(
        batch.with_columns(weight_versions=np.array([4, 4, 8, 12])), [4, 8, 12]
    )
    names = ("spans/max", "staleness/mean", "staleness_worst/max")
    assert [metrics[f"training/off_policy/trajectory_{name}"] for name in names] == [2, 0.5, 2]


def test_an_outage_of_the_reward_is_not_taken_for_groups_without_signal(messages):
    settings = {
        "data.train_batch_size": 8,
        "algorithm.filter_groups.enable": True,
        "reward.retry_wait_s": 0,
    }
    scheduler = counting_scheduler(
        BASE.with_values(ASYNC | settings),
        Rows((n, True) for n in range(1, 400)),
        CountingGroup([1]),
    )
    scheduler.environments[""].rewards.reward_client.fails_after = 14
    with pytest.raises(StopError, match="retries did not mend"):
        scheduler.next(Meter())
    assert scheduler.curricula[""].state_dict()["prompts_drawn"] < 30


def test_a_group_that_grows_has_each_episode_scored_and_counted_once(monkeypatch):
    calls = []

    def submit(pool, samples, is_batch):
        futures = [Future() for _ in samples]
        for sample, future in zip(samples, futures, strict=True):
            calls.append(sample)
            future.set_result(
                {"score": 1} if sample["solution_str"] == "1" else Failure("No answer.", "policy")
            )
        return futures

    monkeypatch.setattr(InstantRewards, "takes_batches", True)
    monkeypatch.setattr(InstantRewards, "submit", submit)
    budget = {"algorithm.rollout_budget.enable": True, "algorithm.rollout_budget.first_samples": 2}
    config = BASE.with_values(budget | {f"{ROLLOUT}.n": 8, "data.train_batch_size": 1})
    monkeypatch.setattr("trainer.curriculum.budget.MOSTLY_SIGNAL", 2)  # Groups then start small.
    scheduler = counting_scheduler(config, Rows([(1, True)] * 9), CountingGroup([9]))
    meter = Meter()
    assert scheduler.next(meter).scores.tolist() == [0, 1] * 4
    assert (len(calls), meter["reward/episodes"], meter["reward/policy_failures"]) == (8, 8, 4)
