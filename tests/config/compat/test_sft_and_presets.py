"""The overrides of SFT, LoRA, reward models and SDPO."""

import pytest

from config.errors import UserError
from tests.support.launches import ACTOR, MODEL, REQUIRED, job_of
from trainer import main_sft
from trainer.checks.settings import setting_notes

SFT = ["--entry=sft", "data.train_files=a.parquet"]
SDPO = [*REQUIRED, f"{ACTOR}.policy_loss.loss_mode=sdpo"]
DISTIL = f"{ACTOR}.self_distillation"


def test_each_sft_trainer_keeps_its_defaults():
    old = job_of(
        *SFT, "model.partial_pretrain=m", "data.micro_batch_size=8", "trainer.n_gpus_per_node=4"
    )
    optim = old.actor.optim
    assert (optim.lr, optim.betas, optim.lr_scheduler_type) == (1e-5, [0.9, 0.95], "cosine")
    assert (old.actor.ppo_micro_batch_size_per_gpu, old.actor.use_dynamic_bsz) == (2, False)
    assert list(setting_notes(old)) == []
    new = job_of(
        *SFT,
        "model.path=m",
        "engine=fsdp",
        "optim=fsdp",
        "optim.warmup_style=cosine",
        "optim.clip_grad=2",
    )
    assert new.actor.optim.lr == 1e-5
    assert new.actor.optim.lr_scheduler_type == "cosine"
    assert new.actor.grad_clip == 2
    assert (new.data.train_batch_size, new.trainer.total_epochs, new.model.path) == (256, 4, "m")


def test_sft_help_lists_keys_that_work(capsys):
    with pytest.raises(SystemExit, match="0"):
        main_sft.main(["--help"])
    lines = [
        line.strip() for line in capsys.readouterr().out.partition("settings:")[2].splitlines()
    ]
    keys = {line.partition("=")[0] for line in lines[1::2]}
    assert {"optim.lr", "model.lora_rank", "data.max_length", "checkpoint.save_contents"} < keys
    assert not any("rollout" in key.replace("actor_rollout_ref", "") for key in keys)
    job_of(
        "--entry=sft",
        *(line for line in lines[1::2] if not set("${") & set(line)),
        *SFT[1:],
        "model.path=m",
    )


def test_sft_prints_a_config_that_loads_again(tmp_path, capsys):
    main_sft.main(["--cfg=job", *SFT[1:], "model.partial_pretrain=m"])
    (tmp_path / "saved.yaml").write_text(capsys.readouterr().out)
    assert (
        job_of(SFT[0], "-cp", tmp_path, "-cn", "saved").actor
        == job_of(*SFT, "model.partial_pretrain=m").actor
    )


def test_torchrun_is_refused(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    with pytest.raises(UserError, match="cannot run under torchrun"):
        main_sft.main([*SFT[1:], "model.path=m"])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("all-linear", "all-linear"),
        ("[a,b]", ["a", "b"]),
        ("'[a,b]'", ["a", "b"]),
        ("'.*[qk]_proj'", ".*[qk]_proj"),
    ],
)
def test_forms_of_target_modules(text, value):
    assert job_of(*REQUIRED, f"{MODEL}.target_modules={text}").model.target_modules == value


def test_the_presets(monkeypatch):
    monkeypatch.setenv("TASK", "sets/chemistry")
    sdpo = job_of("--config-name=sdpo", "data.train_batch_size=4")
    grpo = job_of("-cn", "baseline_grpo", "vars.task=x")
    assert sdpo.data.train_files == ["sets/chemistry/train.parquet"]
    assert grpo.data.val_files == ["x/test.parquet"]
    assert sdpo.sdpo.distillation_topk == 100
    assert sdpo.actor.optim.lr == 1e-5
    assert sdpo.actor.ppo_mini_batch_size == 4
    assert grpo.sdpo is None
    assert grpo.actor.clip_ratio_high == 0.28
    assert grpo.actor.ppo_mini_batch_size == 8
    assert list(setting_notes(grpo)) == list(setting_notes(sdpo)) == []


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (SFT, "^model.path is not set"),
        ([*SFT, "model.path=m", "optim.weigth_decay=0"], "Did you mean optim.weight_decay"),
        (
            [*SFT, "model.path=m", "engine=megatron"],
            "engine=megatron asks for a training backend other than FSDP",
        ),
        ([*SFT, "model.path=m", "data.max_response_length=9"], "is an RL setting"),
        ([*SDPO, f"{ACTOR}.use_kl_loss=true"], "SDPO cannot run with .*use_kl_loss"),
        ([*SDPO, "algorithm.use_kl_in_reward=true"], "SDPO cannot run with .*use_kl_in_reward"),
        ([*SDPO, "algorithm.adv_estimator=gae"], "reads no advantages"),
        ([*SDPO, f"{DISTIL}.full_logit_distillation=false"], "alpha=1"),
        (
            [*SDPO, f"{DISTIL}.include_environment_feedback=false"],
            "neither a demonstration nor feedback",
        ),
        (
            [*SDPO, f"{DISTIL}.feedback_template='{{feedback_raw.upper}}'"],
            "may hold only the fields {feedback_raw}",
        ),
        ([*SDPO, f"{DISTIL}.reprompt_template='{{prompt'"], "Double any other brace"),
        ([*REQUIRED, "reward_model.enable=true"], "model_path is not set"),
    ],
)
def test_refusals(overrides, cause):
    with pytest.raises(UserError, match=cause) as refusal:
        job_of(*overrides)
    assert len(refusal.value.problems) == 1


@pytest.mark.parametrize(
    ("override", "switch"),
    [
        (f"{MODEL}.lora_alpha=8", "lora_rank above 0"),
        (f"{DISTIL}.alpha=1", "loss_mode=sdpo"),
        ("reward_model.model.path=m", "reward_model.enable=true"),
        ("reward.code_execution.timeout_s=1", "code_execution.enable=true"),
        ("data.max_length=9", "trainer.main_sft"),
    ],
)
def test_keys_without_effect(override, switch):
    [note] = setting_notes(job_of(*REQUIRED, override))
    assert note.startswith(f"{override.partition('=')[0]} has no effect") and switch in note


@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        (["model.path=m"], 1e-5),
        (["model.path=m", "model.lora_rank=8"], 1e-4),
        (["model.path=m", "model.lora_adapter_path=adapter"], 1e-4),
        (["model.partial_pretrain=m", "model.lora_rank=8"], 1e-4),
        (["model.path=m", "model.lora_rank=8", "optim.lr=1e-5"], 1e-5),
    ],
)
def test_sft_has_a_default_rate_for_full_training_and_one_for_lora(overrides, rate):
    assert job_of(*SFT, *overrides).actor.optim.lr == rate
