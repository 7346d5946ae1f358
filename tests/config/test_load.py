import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.errors import UserError
from config.schema import SETTINGS
from tests.support.launches import ACTOR, ROLLOUT, config_with
from trainer.checks.settings import setting_notes


def problems(*overrides):
    with pytest.raises(UserError) as refusal:
        config_with(*overrides)
    assert not any("\n" in problem for problem in refusal.value.problems)
    return refusal.value.problems


def test_defaults_follow_other_settings_until_they_are_set():
    config = config_with(
        f"{ACTOR}.clip_ratio=0.1", f"{ACTOR}.clip_ratio_high=0.3", "trainer.project_name=p"
    )
    assert (config.actor.clip_ratio_low, config.actor.clip_ratio_high) == (0.1, 0.3)
    assert config.critic.model.path == "model"
    assert config.trainer.default_local_dir == "checkpoints/p/default"
    assert config.critic.optim.lr == 1e-5
    assert config.actor.optim.lr == 1e-6
    assert config.rollout.val_kwargs.temperature == 0


def test_all_mistakes_are_listed_together():
    messages = problems(
        "data.shufle=true",
        f"{ROLLOUT}.n=0",
        f"{ACTOR}.optim.lr_scheduler_type=wavy",
        "data.train_files=null",
    )
    assert len(messages) == 4
    for part in (
        "Did you mean data.shuffle?",
        "n must be at least 1, not 0",
        "one of constant, cosine",
        "is not set",
    ):
        assert any(part in problem for problem in messages)


@given(st.sampled_from(sorted(SETTINGS)), st.text("01-.e[]{}:,$'\" abnul", max_size=7))
def test_any_value_is_accepted_or_refused_without_a_crash(key, value):
    try:
        assert config_with(f"{key}={value}").given
    except UserError as refusal:
        assert all(problem and "\n" not in problem for problem in refusal.problems)


def test_older_names_plus_signs_and_repeats():
    config = config_with(
        "+trainer.val_before_train=False",
        "trainer.logger=wandb",
        'trainer.logger=["console","wandb"]',
        "reward_model.reward_manager=dapo",
        "+reward_model.reward_kwargs.max_resp_len=9",
        f"{ROLLOUT}.n_val=4",
        f"{ROLLOUT}.n=4",
        f"{ACTOR}.ppo_micro_batch_size=8",
        "critic.ppo_micro_batch_size=8",
        "trainer.n_gpus_per_node=2",
    )
    assert (config.trainer.val_before_train, config.trainer.logger) == (False, ["console", "wandb"])
    assert config.reward.reward_manager.name == "dapo"
    assert config.reward.reward_kwargs.max_resp_len == 9
    assert config.rollout.val_kwargs.n == 4
    assert config.actor.ppo_micro_batch_size_per_gpu == 16
    assert config.critic.ppo_micro_batch_size_per_gpu == 4


@pytest.mark.parametrize(
    ("override", "part"),
    [
        (f"+{ACTOR}.entropy_coef=0", f"Did you mean {ACTOR}.entropy_coeff?"),
        ("trainer.train_batch_size=3", "Did you mean data.train_batch_size?"),
        (f"{ACTOR}.ppo_mini_batch_size=2000", "2000 prompts (global)"),
        (f"{ROLLOUT}.max_model_len=100", "100 tokens"),
        (f"{ROLLOUT}.expert_parallel_size=2", "must be 1 or the size of a replica"),
        (
            "algorithm.rollout_correction.rollout_rs=token_k2",
            "rollout_rs_threshold needs one value",
        ),
    ],
)
def test_a_refusal_names_its_cause(override, part):
    [problem] = problems(override)
    assert part in problem


def test_a_missing_feature_that_stays_off_is_accepted():
    pool = ["reward.reward_model.enable_resource_pool=false", "reward.reward_model.nnodes=2"]
    config = config_with(f"{ROLLOUT}.data_parallel_size=1", *pool)
    assert len(config.accepted) == 3


@pytest.mark.parametrize(
    ("overrides", "parts"),
    [
        ([], []),
        (
            ["algorithm.kl_ctrl.kl_coef=0.1"],
            ["kl_coef has no effect without algorithm.use_kl_in_reward=true"],
        ),
        (["algorithm.kl_ctrl.kl_coef=0.1", "algorithm.use_kl_in_reward=true"], []),
        (
            ["algorithm.adv_estimator=rloo", f"{ROLLOUT}.n=2", "algorithm.lam=0.9"],
            ["lam has no effect without"],
        ),
        ([f"{ACTOR}.tau_pos=2"], ["loss_mode=sapo"]),
        ([f"{ROLLOUT}.name=hf", f"{ROLLOUT}.enable_prefix_caching=true"], []),
        ([f"{ROLLOUT}.name=hf", f"{ROLLOUT}.enable_chunked_prefill=true"], ["name=vllm"]),
        (["algorithm.rollout_correction.rollout_is=token", f"{ROLLOUT}.top_p=0.9"], []),
        (["critic.ppo_micro_batch_size=8"], ["(algorithm.use_kl_in_reward=true)"]),
    ],
)
def test_notes(overrides, parts):
    messages = list(setting_notes(config_with(*overrides)))
    assert len(messages) == len(parts)
    assert all(part in message for part, message in zip(parts, messages, strict=True))
