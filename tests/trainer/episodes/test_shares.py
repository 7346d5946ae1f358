"""Each environment has its share of every batch, in every mode and over every resume."""

from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from config.errors import StopError
from config.schema.environments import Share
from tests.support.counting import Rows
from tests.support.launches import ROLLOUT
from tests.trainer.episodes.test_scheduler import BASE, MODES, SPEEDS, STRATEGY, steps_of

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


@settings(max_examples=60)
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


def test_a_filter_that_finds_no_signal_names_the_environment():
    config = mix({"a": 1, "b": 1}, {"data.train_batch_size": 2})
    config = config.with_values({"environments.b.algorithm.filter_groups.enable": True})
    with pytest.raises(StopError, match=r"environments\.b: .* no group has any signal"):
        list(steps_of([config], rows_of("ab", lambda *_: False), [3]))
