import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.errors import UserError
from config.schema import SETTINGS
from tests.support.launches import ACTOR, ROLLOUT, config_with


def problems(*overrides):
    with pytest.raises(UserError) as refusal:
        config_with(*overrides)
    assert not any("\n" in problem for problem in refusal.value.problems)
    return refusal.value.problems


def test_defaults_follow_other_settings_until_they_are_set():
    config = config_with(f"{ACTOR}.clip_ratio=0.1", f"{ACTOR}.clip_ratio_high=0.3", "trainer.project_name=p")
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (0.1, 0.3)
    assert (config.critic.model.path, config.trainer.default_local_dir) == ("model", "checkpoints/p/default")
    assert (config.critic.optim.lr, config.actor.optim.lr, config.rollout.val_kwargs.temperature) == (1e-5, 1e-6, 0)


def test_all_mistakes_are_listed_together():
    found = problems(
        "data.shufle=true", f"{ROLLOUT}.n=0", f"{ACTOR}.optim.lr_scheduler_type=wavy", "data.train_files=null"
    )
    assert len(found) == 4
    for part in ("Did you mean data.shuffle?", "n must be at least 1, not 0", "one of constant, cosine", "is not set"):
        assert any(part in problem for problem in found)


@given(st.sampled_from(sorted(SETTINGS)), st.text("01-.e[]{}:,$'\" abnul", max_size=7))
def test_any_value_is_accepted_or_refused_without_a_crash(key, value):
    try:
        assert config_with(f"{key}={value}").given
    except UserError as refusal:
        assert all(problem and "\n" not in problem for problem in refusal.problems)
