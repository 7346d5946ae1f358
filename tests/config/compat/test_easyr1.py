"""EasyR1's commands, data layout and reward functions."""

import shlex

import pytest

from config.errors import UserError
from reward.client import RewardClient
from rollout.tokenizer import Tokenizer
from tests.support.launches import job_of, write_parquet
from tests.support.vision import noise, saved
from trainer import doctor
from trainer.data.splits import load_splits

YAML = """
data:
  prompt_key: problem
  answer_key: answer
  rollout_batch_size: 16
  format_prompt: null
  video_fps: 2.0
algorithm:
  adv_estimator: grpo
  use_kl_loss: true
  kl_penalty: low_var_kl
  kl_coef: 1.0e-2
  filter_key: overall
worker:
  actor: {global_batch_size: 8, model: {lora: {rank: 4, target_modules: "q_proj, v_proj"}}}
  rollout: {n: 5, val_override_config: {temperature: 0.6}}
trainer: {save_limit: -1, logger: [console], experiment_name: "it's mine"}
"""
RESULT = (
    "{'overall': w * sample['response_length'], 'accuracy': 1, 'format': sample['response'] == "
    "sample['ground_truth']}"
)
REWARDS = {
    "batch": f"def score(reward_inputs, w):\n    return [{RESULT} for sample in reward_inputs]",
    "sequential": f"REWARD_TYPE = 'sequential'\ndef score(sample, w):\n    return {RESULT}",
}


@pytest.mark.parametrize("kind", REWARDS)
def test_the_doctors_translation_runs_their_data_and_reward(
    tmp_path, tiny_model, capsys, monkeypatch, kind
):
    monkeypatch.chdir(tmp_path)
    for name, text in {
        "config.yaml": YAML,
        "math.jinja": "{{ content | trim }} Box it.",
        "r1.py": REWARDS[kind],
    }.items():
        (tmp_path / name).write_text(text)
    write_parquet(
        tmp_path / "rows.parquet",
        [{"problem": "<image>Find x. ", "answer": "3", "images": [{"bytes": saved(noise(9, 9))}]}],
    )
    overrides = [
        "config=config.yaml",
        "data.train_files=rows.parquet",
        "data.format_prompt=./math.jinja",
    ]
    overrides += [
        f"worker.actor.model.model_path={tiny_model('qwen2_5_vl')}",
        "worker.reward.reward_function=./r1.py:score",
    ]
    doctor.main([*overrides, "worker.reward.reward_function_kwargs.w=0.5"])
    printed = capsys.readouterr().out
    assert printed.startswith("# These have no counterpart, and are left out: data.video_fps.\n")
    config = job_of(*shlex.split(printed.partition("trainer.main_ppo")[2].replace("\\\n", "")))
    assert config.data.train_batch_size == 16
    assert config.actor.ppo_mini_batch_size == 8
    assert config.rollout.n == 5
    assert (config.actor.use_kl_loss, config.actor.kl_loss_coef) == (True, 0.01)
    assert config.rollout.val_kwargs.temperature == 0.6
    assert config.model.target_modules == ["q_proj", "v_proj"]
    assert config.trainer.experiment_name == "it's mine"

    example = load_splits(config, Tokenizer(tiny_model("qwen2_5_vl"), config.model))[0][0]
    assert (example.messages[0]["content"], len(example.images)) == ("<image>Find x. Box it.", 1)
    with RewardClient(config.with_values({"reward.num_workers": 1}).reward) as pool:
        results = pool.score(
            [example.reward_arguments(text, response_length=len(text)) for text in ("3", "four")]
        )
    found = [(result["score"], result["acc"], result["format"]) for result in results]
    assert found == [(0.5, 1, True), (2, 1, False)]
    with pytest.raises(UserError, match="an EasyR1 command"):
        job_of(*overrides)


def test_without_its_yaml_and_with_the_kl_in_the_reward(capsys):
    overrides = ["config=absent.yaml", "data.train_files=hiyouga/geometry3k@train"]
    overrides += ["worker.actor.model.model_path=Qwen/VL"]
    doctor.main(
        [
            *overrides,
            "algorithm.use_kl_loss=false",
            "algorithm.online_filtering=true",
            "worker.rollout.n=4",
        ]
    )
    printed = capsys.readouterr().out
    for part in (
        "YAML file is missing",
        "whatever their mean",
        "kl_ctrl.kl_coef=0.01",
        "data.prompt_key=problem",
    ):
        assert part in printed
