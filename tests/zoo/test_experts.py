"""Mixtures of experts in their published layout, through whole launches and the doctor."""

import pytest

from config.errors import UserError, raise_problems
from tests.support.launches import (
    ACTOR,
    MODEL,
    RAY,
    ROLLOUT,
    job_of,
    letter_task,
    read_lines,
    read_metrics,
    resumed_copy,
    series,
)
from tests.zoo.checkpoints import REFERENCE, stock_model
from tests.zoo.test_training import SHORT, log_probs
from trainer import export
from trainer.algorithms.registry import roles_of
from trainer.checks.models import model_problems
from trainer.cluster.engine_choice import engine_problems
from trainer.run.launch import launch

SIZE, MODE = f"{ACTOR}.fsdp_config.expert_parallel_size", f"{ACTOR}.router_replay.mode"
REPLAYED = "actor/router_replay/replayed_ratio"
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_moe",
        *(pytest.param(name, marks=SLOW) for name in ("qwen3_moe", "gpt_oss", "glm4_5")),
    ],
)
def test_r3_with_an_adapter_and_partial_rollouts_resumes_replays_and_exports(zoo, name, tmp_path):
    import peft

    targets = "target_modules:[q_proj],target_parameters:[gate_up_proj,down_proj]"
    adapter = f"{MODEL}={{lora_rank:4,{targets}}}"
    line = [
        *letter_task(tmp_path, zoo(name)),
        *SHORT,
        adapter,
        f"{MODE}=R3",
        f"{ROLLOUT}.partial.enable=true",
    ]
    line += ["trainer.total_training_steps=2", "trainer.save_freq=1", "trainer.save_episodes=[1]"]
    launch(job_of(*line))
    metrics, resumed = read_metrics(tmp_path), resumed_copy(line, tmp_path, 1)
    assert series(metrics, REPLAYED) == [1, 1] and resumed[2][REPLAYED] == 1
    assert resumed[2]["actor/grad_norm"] == pytest.approx(metrics[2]["actor/grad_norm"], rel=1e-4)

    launch(job_of(*line, f"trainer.replay_episodes={tmp_path}/run/episodes/step_1.npz"))
    [replayed] = read_lines(next((tmp_path / "run").glob("*/metrics.jsonl")))
    assert replayed["data"][REPLAYED] == 1

    export.main([str(tmp_path / "run"), str(tmp_path / "merged"), "--dtype=fp32"])
    source, merged = zoo(name) / REFERENCE, log_probs(stock_model(tmp_path / "merged"))
    adapted = peft.PeftModel.from_pretrained(
        stock_model(source), tmp_path / "run/global_step_2/actor/lora_adapter"
    )
    assert (merged - log_probs(adapted)).abs().max() < 1e-4
    assert (merged - log_probs(stock_model(source))).abs().max() > 0.01


@SLOW
def test_a_run_with_divided_experts_resumes_on_one_device(zoo, tmp_path):
    line = [
        *letter_task(tmp_path, zoo("qwen3_5_moe")),
        *SHORT,
        f"{MODE}=R3",
        "trainer.total_training_steps=2",
    ]
    launch(job_of(*line, "trainer.save_freq=1", RAY, "trainer.n_gpus_per_node=2", f"{SIZE}=2"))
    metrics, resumed = read_metrics(tmp_path), resumed_copy(line, tmp_path, 1)
    assert resumed[2]["actor/grad_norm"] == pytest.approx(metrics[2]["actor/grad_norm"], rel=1e-3)
    assert max(series(metrics, "rollout_corr/log_prob_abs_diff")) < 1e-3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (
            "qwen3_moe",
            [f"{SIZE}=3", "trainer.n_gpus_per_node=3"],
            r"size=3 does not divide the \d+ experts",
        ),
        (
            "qwen3_moe",
            [f"{SIZE}=4", "trainer.n_gpus_per_node=6"],
            "size=4 does not divide the 6 device",
        ),
        (
            "qwen3_moe",
            [f"{SIZE}=4", "trainer.n_gpus_per_node=4", f"{ACTOR}.fsdp_config.fsdp_size=2"],
            "the 2 device",
        ),
        (
            "qwen3",
            [f"{ACTOR}.veomni.expert_parallel_size=2", "trainer.n_gpus_per_node=2"],
            "veomni.*no fused experts",
        ),
        (
            "qwen3",
            [f"{ACTOR}.veomni.router_replay.mode=R2"],
            "R2 repeats choices of experts, but.*no fused experts",
        ),
        ("qwen3_moe", [f"{MODE}=R2", "algorithm.rollout_correction.bypass_mode=true"], "Use R3"),
        ("qwen3_moe", [f"{ROLLOUT}.quantization=fp8"], "needs vLLM on a GPU"),
    ],
)
def test_the_doctor_refuses(zoo, tmp_path, name, options, message):
    def check():
        config = job_of(*letter_task(tmp_path, zoo(name)), *SHORT, RAY, *options)
        roles = roles_of(config)
        raise_problems(
            [
                *engine_problems(config, False),
                *model_problems(config, roles, roles["actor"].tokenizer()),
            ]
        )

    with pytest.raises(UserError, match=message):
        check()
