"""The whole loop on CUDA with vLLM. `pytest -m gpu` runs it; the project has not."""

import pytest
import torch

from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    RAY,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    read_metrics,
    run_command,
    series,
)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]
TWO_RANKS = [RAY, "trainer.n_gpus_per_node=2", f"{ROLLOUT}.tensor_model_parallel_size=2"]
SEPARATE = ["trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.n_gpus_per_node=1"]
RECIPES = {
    "grpo": [],
    "ppo with offload": [
        "algorithm.adv_estimator=gae",
        "critic.optim.lr=1e-3",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.fsdp_config={{param_offload:true,optimizer_offload:true}}",
    ],
    "lora": [
        f"{MODEL}.lora_rank=16",
        f"{ACTOR}.optim.lr=1e-2",
        f"{ACTOR}.fsdp_config.offload_policy=true",
    ],
    "one process": ["trainer.launcher=local"],
    "bf16 and partial": [f"{ACTOR}.fsdp_config.model_dtype=bf16", f"{ROLLOUT}.partial.enable=true"],
    "two GPUs": [*TWO_RANKS, f"{ACTOR}.ulysses_sequence_parallel_size=2"],
    "R3": [f"{ACTOR}.router_replay.mode=R3"],
    "R3 on two GPUs": [
        *TWO_RANKS,
        f"{ACTOR}.router_replay.mode=R3",
        "trainer.v1.trainer_mode=colocate_async",
    ],
    "separate_async": SEPARATE,
    "R3 and separate_async": [*SEPARATE, f"{ACTOR}.router_replay.mode=R3"],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_it_learns_and_resumes(tmp_path, tiny_model, recipe):
    if torch.cuda.device_count() < (2 if "two GPUs" in recipe or "separate" in recipe else 1):
        pytest.skip("there are too few GPUs")
    line = [
        *letter_task(tmp_path, tiny_model("qwen3_moe" if "R3" in recipe else "qwen2")),
        f"{ROLLOUT}.name=vllm",
        "trainer={launcher:ray,device:cuda,precision:bf16,n_gpus_per_node:1}",
        *RECIPES[recipe],
    ]
    for steps in (12, 24):
        done = run_command("main_ppo", *line, f"trainer.total_training_steps={steps}")
        assert done.returncode == 0, done.stderr
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    # Those train on older weights' tokens.
    if not any("async" in override for override in RECIPES[recipe]):
        assert metrics[13][GAP] < 0.1, "the engine has the resumed weights"
    assert len(series(metrics, "perf/max_memory_allocated_gb")) == 24
