"""From a bf16 checkpoint at a small learning rate, a bf16 run learns as an fp32 run does."""

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from tests.support.launches import ACTOR, MODEL, letter_task, read_metrics, train
from tests.support.workers import local_workers, open_workers
from tests.workers.test_gradient import training_batch
from trainer import export

BF16, FP32 = "trainer.precision=bf16", "trainer.precision=fp32"
# A typical weight of the tiny model is 1e-4 away from rounding to another value.
RATE = 4e-6
SHORT = ["data.train_batch_size=2", f"{ACTOR}.optim.lr={RATE}", "trainer.total_training_steps=2"]
SDPO = [
    f"{ACTOR}.policy_loss.loss_mode=sdpo",
    f"{ACTOR}.self_distillation.success_reward_threshold=0.1",
]


def weights(folder):
    return load_file(folder / "model.safetensors")


def share_seen(seen, exact, start):
    """Return how much of the exact weights' change shows in the others: their projection on it."""
    seen, exact = (
        torch.cat([(part[name].double() - start[name].double()).flatten() for name in start])
        for part in (seen, exact)
    )
    return float(seen @ exact / exact.square().sum())


def computed_with(workers, role):
    return {
        name: tensor.clone()
        for name, tensor in workers.group.worker.training.models[role].full_weights(False)
    }


def test_a_few_small_steps_raise_the_objective_as_in_fp32(published):
    batch, gains = training_batch(), []
    for options in ([FP32], [BF16], [BF16, f"{ACTOR}.fsdp_config.model_dtype=bf16"]):
        with local_workers(published, *options) as workers:
            before = workers.with_old_log_probs(batch).old_log_probs
            for _ in range(3):
                workers.update_actor(batch, lr=RATE)
            after = workers.with_old_log_probs(batch).old_log_probs
        gains.append(((after - before) * batch.advantages)[batch.mask].mean())
    assert gains[0] > 0 and gains[1:] == pytest.approx([gains[0]] * 2, rel=0.15)


def test_a_critic_and_a_moving_average_see_small_changes_too(published):
    start = weights(published)
    name = "layers.0.mlp.up_proj.weight"
    with local_workers(published, BF16, "algorithm.adv_estimator=gae") as workers:
        master = workers.group.worker.training.models["critic"].changing_tensors()[name].to_local()
        assert computed_with(workers, "critic")[name].equal(start[f"model.{name}"])
        master.detach().add_(1e-5)
        change = computed_with(workers, "critic")[name].double() - start[f"model.{name}"]
        assert change.mean() == pytest.approx(1e-5, rel=0.15)
    with local_workers(published, BF16, *SDPO) as workers:
        learner = workers.group.worker.training.learners["actor"]
        learner.teacher.move_towards_student(0.1)
        torch.testing.assert_close(computed_with(workers, "teacher"), start, rtol=0, atol=0)
        learner.model.changing_tensors()[f"model.{name}"].detach().add_(1e-4)
        learner.teacher.move_towards_student(0.1)
        change = (
            computed_with(workers, "teacher")[f"model.{name}"].double() - start[f"model.{name}"]
        )
        assert change.mean() == pytest.approx(1e-5, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        [f"{ACTOR}.use_kl_loss=true"],
        [f"{MODEL}.lora_rank=4", f"{ACTOR}.optim.lr=1e-3"],
        pytest.param([*SDPO, f"{ACTOR}.fsdp_config.model_dtype=bf16"], marks=pytest.mark.slow),
    ],
    ids=["full", "lora", "bf16 weights and a teacher"],
)
def test_a_run_resumes_exactly_and_exports_what_the_engine_sampled_from(
    published, tmp_path, options
):
    line = [*letter_task(tmp_path, published), BF16, *SHORT, *options, "trainer.save_freq=1"]
    train(*line)
    assert read_metrics(tmp_path)[1].get("actor/kl_loss", 0) == 0
    final = weights(tmp_path / "run/global_step_2/actor/huggingface")
    assert any(not tensor.equal(final[name]) for name, tensor in weights(published).items())

    resumed = [
        f"trainer.resume_from_path={tmp_path}/run/global_step_1",
        f"trainer.default_local_dir={tmp_path}/again",
    ]
    train(*line, *resumed)
    for run in ("run", "again"):
        dcp_to_torch_save(tmp_path / run / "global_step_2/actor/shards", tmp_path / f"{run}.pt")
    torch.testing.assert_close(
        torch.load(tmp_path / "again.pt"), torch.load(tmp_path / "run.pt"), rtol=0, atol=0
    )

    export.main([str(tmp_path / "run"), str(tmp_path / "out")])
    torch.testing.assert_close(weights(tmp_path / "out"), final, rtol=0, atol=0)


def test_what_an_fp32_run_has_learnt_survives_an_export_and_a_resume_in_bf16(published, tmp_path):
    line = [*letter_task(tmp_path, published), *SHORT]
    train(*line)
    start, exact = weights(published), weights(tmp_path / "run/global_step_2/actor/huggingface")
    rounded = {name: tensor.bfloat16() for name, tensor in exact.items()}
    assert share_seen(rounded, exact, start) < 0.2

    export.main([str(tmp_path / "run"), str(tmp_path / "out")])
    assert share_seen(weights(tmp_path / "out"), exact, start) == pytest.approx(1, abs=0.1)
    train(*line, BF16, "trainer.total_training_steps=3", f"{ACTOR}.optim.lr=0")
    resumed = weights(tmp_path / "run/global_step_3/actor/huggingface")
    assert share_seen(resumed, exact, start) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_the_master_weights_do_not_depend_on_the_sharding(tiny_model, ray_cluster):
    def masters(worker):
        parameters = worker.training.models["actor"].module.network.named_parameters()
        return {name: parameter.full_tensor().detach() for name, parameter in parameters}

    model = tiny_model("qwen3_moe")
    with local_workers(model, BF16) as workers:
        alone = masters(workers.group.worker)
    with open_workers(4) as load:
        for sharding in ("fsdp_size=2", "expert_parallel_size=2"):
            workers = load(model, BF16, f"{ACTOR}.fsdp_config.{sharding}")
            torch.testing.assert_close(workers.group.run(masters)[0], alone, rtol=0, atol=0)
