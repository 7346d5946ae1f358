"""Each environment has its share of every batch, in every mode and over every resume."""

from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import StopError
from config.schema.environments import Share
from tests.support.counting import Rows
from tests.support.launches import ACTOR, ROLLOUT
from tests.trainer.episodes.test_scheduler import (
    ASYNC,
    BASE,
    MODES,
    SPEEDS,
    STRATEGY,
    THRESHOLD,
    steps_of,
)
from trainer.algorithms.mini_batches import mini_batch_masks

STEPS = 8
WEIGHTS = st.lists(st.sampled_from([0.1, 0.3, 1, 2, 7]), min_size=2, max_size=3)


def mix(weights, values, own=()):
    """Each environment has groups of another size."""
    environments = {
        name: {"weight": weight, f"{ROLLOUT}.n": 2 + "abc".index(name), **dict(own)}
        for name, weight in weights.items()
    }
    length = {"trainer.total_epochs": 99, "trainer.total_training_steps": STEPS}
    return BASE.with_values(length | values | {"environments": environments})


def rows_of(names, has_signal=lambda name, row: True):
    """The first environment is twenty times as slow as the others."""
    return {
        name: Rows((40 if name == "a" else 2, has_signal(name, row)) for row in range(5))
        for name in names
    }


def prompts_of(steps, name):
    return [one for batch, _ in steps for one in batch.prompts.values() if one.environment == name]


@given(WEIGHTS, st.integers(0, 10**9))
def test_shares_add_up_never_fall_and_stay_near_their_quota(weights, prompts):
    shares = [Share(tuple(weights), number) for number in range(len(weights))]
    assert sum(share.among(prompts) for share in shares) == prompts
    for share in shares:
        assert share.among(prompts + 1) - share.among(prompts) in (0, 1)
        assert abs(share.among(prompts) - prompts * share.fraction) < 1


@settings(max_examples=20)
@given(WEIGHTS, st.integers(1, 6), MODES, SPEEDS, st.sets(st.integers(1, 6)), st.booleans())
def test_no_mode_lets_a_fast_environment_crowd_out_a_slow_one(
    weights, size, mode, speeds, resumes, filters
):
    by_name = dict(zip("abc", weights, strict=False))
    values = {"data.train_batch_size": size, "algorithm.filter_groups.enable": filters}
    config = mix(by_name, values | mode)
    rows = rows_of(by_name, lambda name, row: not filters or name == "a" or row % 2)
    steps = list(steps_of([config], rows, speeds, resumes))
    assert len(steps) == STEPS
    total, trained = sum(Fraction(str(weight)) for weight in weights), Counter()
    for version, (batch, meter) in enumerate(steps):
        counts = Counter(prompt.environment for prompt in batch.prompts.values())
        trained += counts
        assert counts.total() == size
        assert version - batch.weight_versions.min() <= config.mode.max_staleness
        for name, weight in by_name.items():
            quota = Fraction(str(weight)) / total * size
            assert abs(trained[name] - quota * (version + 1)) < 1
            assert meter.get(f"source/{name}/share", 0) == counts[name] / size
        for group_id, members in Counter(batch.groups.tolist()).items():
            assert members == 2 + "abc".index(batch.prompts[group_id].environment)
    group_ids = [group_id for batch, _ in steps for group_id in batch.prompts]
    assert len(set(group_ids)) == len(group_ids)
    if not filters and mode.get(STRATEGY) != "drop":
        for name in by_name:
            taken = sorted(prompts_of(steps, name), key=lambda prompt: prompt.group_id)
            assert [prompt.row for prompt in taken] == [n % 5 for n in range(trained[name])]


@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_an_environment_can_be_added_and_another_removed_on_a_resume(mode):
    values = {"data.train_batch_size": 4, "trainer.v1.trainer_mode": mode}
    configs = [mix({"a": 1, "b": 1}, values), mix({"c": 3, "a": 1}, values)]
    steps = list(steps_of(configs, rows_of("abc"), [3], resumes={3}))
    counts = [Counter(one.environment for one in batch.prompts.values()) for batch, _ in steps]
    assert counts == [{"a": 2, "b": 2}] * 3 + [{"a": 1, "c": 3}] * 5
    for name, count in (("a", 11), ("c", 15)):
        assert [prompt.row for prompt in prompts_of(steps, name)] == [n % 5 for n in range(count)]
    assert len({group_id for batch, _ in steps for group_id in batch.prompts}) == 4 * STEPS


def test_a_share_that_shrinks_on_a_resume_keeps_the_bound_on_staleness(messages):
    values = {"data.train_batch_size": 10, THRESHOLD: 2} | ASYNC
    configs = [mix({"a": 1, "b": 9}, values), mix({"a": 9, "b": 1}, values)]
    for version, (batch, _) in enumerate(steps_of(configs, rows_of("ab"), [3], resumes={2})):
        assert len(batch.prompts) == 10 and version - batch.weight_versions.min() <= 1
    assert "environments.b: 8 unfinished groups are dropped" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("switch", ["filter_groups", "rollout_budget"])
def test_a_run_goes_on_while_any_environment_has_signal(messages, switch):
    config = mix({"a": 1, "b": 1}, {"data.train_batch_size": 2, f"algorithm.{switch}.enable": True})
    steps = list(steps_of([config], rows_of("ab", lambda name, _: name == "a"), [30]))
    assert [meter["source/a/share"] for _, meter in steps] == [1] * STEPS
    assert "environments.b: " in messages.text and "only 0 of 1 prompts" in messages.text
    with pytest.raises(StopError, match="No group of any environment"):
        list(steps_of([config], rows_of("ab", lambda *_: False), [30]))


def test_each_mini_batch_has_the_shares_too():
    config = mix({"a": 3, "b": 1}, {"data.train_batch_size": 8, f"{ACTOR}.ppo_mini_batch_size": 4})
    batch, _ = next(steps_of([config], rows_of("ab"), [30]))
    for members in mini_batch_masks(batch, config.actor):
        names = [prompt.environment for prompt in batch.take(members).prompts.values()]
        assert Counter(names) == {"a": 3, "b": 1}
