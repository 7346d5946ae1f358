"""The whole loop with trainer.device=cuda, on a simulated device.

Its numbers must be those of a CPU.
"""

import gc

import numpy as np
import pytest
import torch

from tests.support import naive
from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    ROLLOUT,
    ROOT,
    letter_task,
    read_metrics,
    run_command,
    series,
    sft_task,
    train,
)
from tests.support.preference_runs import pair_rows, preference_task
from tests.support.simulated_cuda import simulated_cuda
from tests.support.tasks import image_task
from tests.support.workers import local_workers
from workers.losses import objectives

CUDA = "trainer.device=cuda"
SHORT = ["data.train_batch_size=4", f"{ROLLOUT}.n=4", "trainer.val_before_train=false"]
OFFLOAD = "{param_offload:true,optimizer_offload:true}"
RECIPES = {
    "ppo with offload": (
        "qwen3",
        "algorithm.adv_estimator=gae",
        "critic.optim.lr=1e-3",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.fsdp_config={OFFLOAD}",
        f"critic.fsdp={OFFLOAD}",
        "actor_rollout_ref.ref.fsdp_config.param_offload=true",
    ),
    "sdpo": (
        "llama",
        f"{ACTOR}.policy_loss.loss_mode=sdpo",
        f"{ACTOR}.self_distillation={{teacher_update_rate:0.5,success_reward_threshold:0.1}}",
        "actor_rollout_ref.ref.fsdp_config.param_offload=true",
    ),
    "sft": ("llama", "model.enable_gradient_checkpointing=true", "engine.offload_policy=true"),
    "dpo": ("llama", "preference.loss=orpo", "data.max_token_len_per_gpu=16"),
    "kto": ("llama", "preference.loss=kto"),
    "rm": ("qwen3", "model.lora_rank=4", "engine.offload_policy=true"),
    "images": (
        "qwen3_vl",
        f"{ACTOR}.entropy_coeff=0.01",
        "algorithm.rollout_correction.rollout_is=token",
    ),
    "hybrid": ("qwen3_5", f"{MODEL}.enable_activation_offload=true"),
    "experts": (
        "qwen3_moe",
        f"{MODEL}.enable_gradient_checkpointing=true",
        f"{ACTOR}.router_replay.mode=R3",
    ),
    "qlora": (
        "llama",
        f"{MODEL}={{lora_rank:4,load_in_4bit:true,enable_activation_offload:true}}",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.fsdp_config={OFFLOAD}",
    ),
    "lora with experts": (
        "gpt_oss",
        f"{MODEL}={{lora_rank:4,target_parameters:[down_proj]}}",
        f"{ACTOR}.router_replay.mode=R2",
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.fsdp_config={OFFLOAD}",
    ),
}
SLOW = ("qlora", "kto", "rm", "hybrid", "experts", "images", "lora with experts")
PREFERENCE_ENTRIES = {"dpo": "dpo", "kto": "dpo", "rm": "rm"}


def line_of(recipe, folder, tiny_model):
    folder.mkdir()
    family, *options = RECIPES[recipe]
    if recipe == "sft":
        return ["--entry=sft", *sft_task(folder, tiny_model(family)), *options]
    if entry := PREFERENCE_ENTRIES.get(recipe):
        return [*preference_task(folder, tiny_model(family), pair_rows(12, True), entry), *options]
    task = image_task if recipe == "images" else letter_task
    return [*task(folder, tiny_model(family)), *SHORT, *options]


def assert_same_training(folder, expected_folder, steps):
    found, expected = read_metrics(folder), read_metrics(expected_folder)
    for name, value in expected[steps].items():
        if name.endswith(("grad_norm", "score/mean", "kl_loss", "/loss")):
            assert found[steps][name] == pytest.approx(value, rel=2e-3), name
    assert min(series(found, "actor/grad_norm") or series(found, "train/grad_norm")) > 0
    assert max(series(found, GAP), default=0) < 1e-3
    assert len(series(found, "perf/max_memory_allocated_gb")) == steps


@pytest.mark.parametrize(
    "recipe",
    [pytest.param(name, marks=[pytest.mark.slow] if name in SLOW else []) for name in RECIPES],
)
def test_a_run_that_is_saved_and_resumed_gives_the_numbers_of_a_cpu(
    tmp_path, tiny_model, messages, monkeypatch, recipe
):
    # A CPU's own layers round differently, which can change a sampled token.
    monkeypatch.setattr("workers.models.sharded_model.use_eager_layers", lambda _: None)
    monkeypatch.setattr("workers.attention.kernels._can_share_contexts", lambda *_: False)
    three_steps = "trainer={total_training_steps:3,model_check:skip}"
    train(*line_of(recipe, tmp_path / "cpu", tiny_model), three_steps)
    line = line_of(recipe, tmp_path / "cuda", tiny_model)
    with simulated_cuda() as gpu:
        # Only the third step shows whether the second had the optimizer's state of the first.
        for part in ("trainer.total_training_steps=1", three_steps):
            train(*line, CUDA, part)
            assert gpu.allocated < gpu.peak / 20, "a run gives its memory back"
    assert_same_training(tmp_path / "cuda", tmp_path / "cpu", steps=3)
    assert "Resuming after step 1" in messages.text
    assert "Planned for 80 GiB a device" in messages.text
    assert "warning" not in messages.text


@pytest.mark.parametrize(
    "options", [[], [f"{MODEL}.lora_rank=4"], [f"{ACTOR}.fsdp_config.model_dtype=bf16"]]
)
def test_by_default_it_computes_in_bf16_on_the_variable_length_kernel(
    tmp_path, tiny_model, messages, options
):
    line = [*letter_task(tmp_path, tiny_model("qwen3")), *SHORT, *options, f"{ROLLOUT}.name=auto"]
    with simulated_cuda():
        train(*line, CUDA, "trainer={precision:auto,total_training_steps:2}")
    assert "computing in bfloat16" in messages.text
    assert "packed, on the varlen kernel" in messages.text
    assert 0 < max(series(read_metrics(tmp_path), GAP)) < 0.1


def test_attention_sinks_run_on_the_variable_length_kernel(tiny_model):
    batch = batch_with_advantages()
    with (
        simulated_cuda(),
        local_workers(tiny_model("gpt_oss"), CUDA, "trainer.precision=bf16") as workers,
    ):
        assert workers.models["actor"].info.kernel == "varlen"
        assert workers.update_actor(batch, lr=0)["actor/grad_norm"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_ulysses_and_hybrid_sharding_on_four_ray_workers_that_see_all_gpus(
    tmp_path, tiny_model, family
):
    """Left to itself, the plan divides the experts of a model that does not stay gathered."""
    model = f"{MODEL}.path={tiny_model(family)}"
    train(
        *line_of("ppo with offload", tmp_path / "cpu", tiny_model),
        model,
        "trainer.total_training_steps=2",
    )
    hook = "{worker_process_setup_hook:tests.support.simulated_cuda.install_for_good}"
    options = [
        CUDA,
        "trainer={launcher:ray,total_training_steps:2}",
        f"{ACTOR}.ppo_max_token_len_per_gpu=16",
        f"+ray_kwargs.ray_init={{num_gpus:4,runtime_env:{hook}}}",
        *(f"{role}.ulysses_sequence_parallel_size=2" for role in (ACTOR, "critic")),
        f"{ACTOR}.fsdp_config.fsdp_size=2",
        f"{ACTOR}.fsdp_config.reshard_after_forward=true",
    ]
    line = line_of("ppo with offload", tmp_path / "cuda", tiny_model)
    environment = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    done = run_command("main_ppo", *line, model, *options, env=environment)
    assert done.returncode == 0 and "4 worker(s) on cuda" in done.stderr, done.stderr
    assert (f"{ACTOR}.fsdp_config.expert_parallel_size=2" in done.stderr) == (family == "qwen3_moe")
    assert_same_training(tmp_path / "cuda", tmp_path / "cpu", steps=2)


def unfinished_copy(like, column):
    return like.new_zeros(len(column)).to("cpu", non_blocking=True).sum()


PLANTED = {
    "on the same device": lambda like, column: torch.tensor(column),
    "to numpy": lambda like, column: like.detach().numpy(),
    "for generator": lambda like, column: torch.rand(
        len(column), device=like.device, generator=torch.Generator()
    ),
    "before its non-blocking copy": unfinished_copy,
}


def batch_with_advantages():
    batch = naive.random_batch()
    return batch.with_columns(advantages=np.ones(len(batch.mask), np.float32))


@pytest.mark.parametrize("cause", PLANTED)
def test_a_planted_bug_fails(tiny_model, monkeypatch, cause):
    monkeypatch.setattr(objectives, "like", PLANTED[cause])
    with (
        simulated_cuda(),
        local_workers(tiny_model(), CUDA) as workers,
        pytest.raises(Exception, match=cause),
    ):
        workers.update_actor(batch_with_advantages(), lr=0)


def test_a_micro_batch_never_waits_for_the_device(tiny_model):
    """An update waits a few times in all: for its gradient's norm, a check and its metrics."""
    waits = []
    for rows in (13, 4):
        options = ["trainer.precision=bf16", f"{ACTOR}.ppo_micro_batch_size_per_gpu={rows}"]
        with simulated_cuda() as gpu, local_workers(tiny_model("qwen3"), CUDA, *options) as workers:
            batch = workers.with_old_log_probs(batch_with_advantages())
            workers.update_actor(batch, lr=0)
            gpu.waits.clear()
            workers.update_actor(batch, lr=0)
            waits.append(gpu.waits)
    assert waits[0] == waits[1]
    assert 0 < waits[0].total() <= 7, waits[0]


def test_a_worker_thaws_what_it_has_frozen_and_so_gives_all_memory_back(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), *SHORT, "trainer.total_training_steps=1"]
    with simulated_cuda(freezes=True) as gpu:
        train(*line, CUDA)
        assert gc.get_freeze_count() == 0 and gpu.allocated < gpu.peak / 20


def test_offload_goes_through_pinned_memory_and_copies_frozen_weights_out_once(tiny_model):
    options = [f"{ACTOR}.use_kl_loss=true", "actor_rollout_ref.ref.fsdp_config.param_offload=true"]
    options.append(f"{ACTOR}.ppo_epochs=2")  # Nothing may move between the calls of one update.
    with (
        simulated_cuda() as gpu,
        local_workers(tiny_model(), CUDA, *options, f"{ACTOR}.fsdp_config={OFFLOAD}") as workers,
    ):
        reference = workers.group.worker.training.models["ref"].module
        weights = sum(parameter.nbytes for parameter in reference.parameters())
        for _ in range(2):
            gpu.copied.clear()
            workers.update_actor(workers.with_ref_log_probs(batch_with_advantages()), lr=0.1)
        assert gpu.allocated < weights / 10
    # The actor's weights and Adam's two moments go both ways, and the reference model only to the
    # device.
    assert gpu.copied["to the host", "pinned"] == 3 * weights
    assert gpu.copied["to the GPU", "pinned"] == pytest.approx(4 * weights, rel=0.05)
    pageable = gpu.copied["to the host", "pageable"] + gpu.copied["to the GPU", "pageable"]
    assert pageable < weights / 100
