"""A token is trained over the set that it was sampled from, as in stock transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.batch import Batch, Prompt, objects
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.kept_sets import KeptSets
from tests.support import naive
from tests.support.kept_sets import log_probs_and_entropy, recorded_mask, with_random_sets
from tests.support.launches import (
    ACTOR,
    MODEL,
    ROLLOUT,
    job_of,
    letter_task,
    needs_vllm,
    read_lines,
    read_metrics,
    series,
)
from tests.support.models import VOCABULARY, stock_adapted, stock_model, write_adapter
from tests.support.workers import RecordingWorker, local_workers, open_workers
from tests.workers import test_post_training as post_training
from tests.workers.test_gradient import TOLERANCE, training_batch
from trainer.episodes.agent_setup import service_settings
from trainer.run.launch import launch
from workers.models import head

TEMPERATURE, GAP = 0.7, 1e-3
EPISODES = [
    Episode(Prompt(group, np.arange(10 + group, 30)), sample)
    for group in range(2)
    for sample in range(3)
]
ALL_TERMS = [
    f"{ROLLOUT}.temperature={TEMPERATURE}",
    f"{ACTOR}.entropy_coeff=0.1",
    f"{ACTOR}.use_kl_loss=true",
    f"{ACTOR}.kl_loss_coef=0.5",
    f"{ACTOR}.kl_loss_type=mse",
    f"{ACTOR}.ppo_max_token_len_per_gpu=40",
]
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _tiny_chunks(monkeypatch):
    monkeypatch.setitem(
        head.SIZES, "cpu", head.HeadSizes(24 * VOCABULARY, 5 * VOCABULARY, 24 * VOCABULARY)
    )


def assert_trained_over(workers, model, reference, batch, mask):
    """Compare the old and reference log-probs, the entropy, and the whole loss's gradient."""
    trained = naive.padded(batch, batch.mask)
    log_probs, entropy = log_probs_and_entropy(
        naive.logits(model, batch) / TEMPERATURE, batch, mask
    )
    ref_log_probs, _ = log_probs_and_entropy(
        naive.logits(reference, batch).detach() / TEMPERATURE, batch, mask
    )
    batch = workers.with_ref_log_probs(workers.with_old_log_probs(batch))
    for name, expected in {
        "old_log_probs": log_probs,
        "entropy": entropy,
        "ref_log_probs": ref_log_probs,
    }.items():
        torch.testing.assert_close(
            naive.padded(batch, getattr(batch, name)), expected * trained, atol=1e-4, rtol=0
        )

    random = np.random.default_rng(0)
    advantages, shift = random.normal(size=(2, len(batch.mask))).astype(np.float32)
    workers.update_actor(
        batch.with_columns(advantages=advantages, ref_log_probs=batch.ref_log_probs + shift), lr=0
    )
    losses = (
        naive.ppo_losses(log_probs, log_probs.detach(), naive.padded(batch, advantages))
        - 0.1 * entropy
    )
    losses = losses + 0.5 * (log_probs - ref_log_probs - naive.padded(batch, shift)).square() / 2
    expected = naive.gradients(model, naive.average(losses, trained))
    assert naive.relative_error(workers.group.gradients("actor")[0][-1], expected) < TOLERANCE
    return batch


@pytest.fixture(scope="module", params=["hf", pytest.param("vllm", marks=[needs_vllm, SLOW])])
def engine_options(request):
    return [f"{ROLLOUT}.name={request.param}", *ALL_TERMS]


AGENT = """
async def run(row, talk):
    for turn in range(4):
        await talk.generate(stop=list('abcdefgh'), max_tokens=8)
        if turn == 1:
            talk.restart([{'role': 'user', 'content': 'Anew'}])
        else:
            talk.add('user', 'More')
"""


def test_what_an_engine_has_sampled(engine_options, tiny_model, tmp_path):
    (tmp_path / "agent.py").write_text(AGENT)
    options = [
        *engine_options,
        f"{ROLLOUT}.agent.path={tmp_path}/agent.py",
        "data.max_response_length=160",
    ]
    model = stock_model(tiny_model())
    with local_workers(
        tiny_model(), *options, worker_class=RecordingWorker, has_images=False
    ) as workers:
        for limits in ({"top_k": 3}, {"top_p": 0.7}, {"top_p": 0.5, "top_k": 9}):
            batch = workers.generator.sample(
                EPISODES, Sampling(8, (), TEMPERATURE, **limits), "test"
            )
            batch = assert_trained_over(workers, model, model, batch, recorded_mask(batch))
            assert np.abs(batch.old_log_probs - batch.sampler_log_probs).max() < GAP

        forced = objects(
            [
                KeptSets.of([token.tobytes() for token in row])
                for row in batch.split(batch.token_ids)
            ]
        )
        workers.update_actor(batch.with_columns(kept_sets=forced, advantages=batch.entropy), lr=0)
        assert not any(
            gradient.any() for gradient in workers.group.gradients("actor")[0][-1].values()
        )

        workers.generator.start_agents(service_settings(workers.config, None))
        row = {
            "messages": [{"role": "user", "content": "Go"}],
            "extra_info": {},
            "uses_tools": False,
        }
        episodes = [replace(episode, row=row) for episode in EPISODES]
        batch = workers.generator.sample(
            episodes, Sampling(160, (), TEMPERATURE, top_p=0.7), "agents"
        )
        batch = workers.with_old_log_probs(batch)
        assert [(trace.replies, trace.failure) for trace in batch.traces] == [(4, None)] * len(
            batch
        )
        assert batch.has_branches
        assert np.abs(batch.old_log_probs - batch.sampler_log_probs).max() < GAP


def test_an_adapter_on_a_model_that_caps_its_logits(tiny_model, tmp_path):
    folder, (batch, mask) = tiny_model("gemma2"), with_random_sets(training_batch())
    adapter = write_adapter(tmp_path / "adapter", folder)
    options = [
        *ALL_TERMS,
        f"{MODEL}.lora_adapter_path={adapter}",
        "actor_rollout_ref.ref.keep_adapter=false",
    ]
    with local_workers(folder, *options, worker_class=RecordingWorker, has_images=False) as workers:
        assert_trained_over(
            workers, stock_adapted(stock_model(folder), adapter), stock_model(folder), batch, mask
        )


@pytest.mark.parametrize(
    ("option", "k"),
    [
        ("distillation_topk=7", 7),
        ("distillation_topk=null", None),
        ("full_logit_distillation=false", 0),
    ],
)
def test_a_teacher_teaches_all_tokens_unless_only_the_sampled_one_counts(tiny_model, option, k):
    batch, mask = with_random_sets(post_training.taught_batch())
    options = [
        *post_training.SDPO,
        f"{post_training.DISTIL}.{option}",
        f"{post_training.DISTIL}.alpha=1",
    ]
    options.append(f"{ACTOR}.entropy_coeff=0.1")
    with local_workers(
        tiny_model(), *options, worker_class=RecordingWorker, has_images=False
    ) as workers:
        workers.update_actor(batch, lr=0)
        [found] = workers.group.gradients("actor")[0]
    model = stock_model(tiny_model())
    taught = batch.mask & batch.spread(
        np.array([len(prompt) > 0 for prompt in batch.teacher_prompts])
    )
    teacher = post_training.on_teacher_prompts(model, batch).detach()
    log_probs, entropy = log_probs_and_entropy(
        naive.logits(model, batch) / TEMPERATURE, batch, mask
    )
    losses, divergence = -0.1 * entropy, {}
    if k == 0:
        teacher_log_probs, _ = log_probs_and_entropy(teacher / TEMPERATURE, batch, mask)
        losses = losses + (log_probs - teacher_log_probs).detach() * log_probs
    else:
        divergence = post_training.expected_sdpo_gradient(model, teacher, batch, k, alpha=1)
    expected = naive.gradients(model, naive.average(losses, naive.padded(batch, taught)))
    expected = {name: gradient + divergence.get(name, 0) for name, gradient in expected.items()}
    assert naive.relative_error(found, expected) < TOLERANCE


@SLOW
def test_under_sequence_parallelism(ray_cluster, tiny_model):
    model, (batch, mask) = stock_model(tiny_model()), with_random_sets(training_batch())
    sections = (f"{ACTOR}.fsdp_config", "actor_rollout_ref.ref.fsdp_config")
    with open_workers(2) as load:
        parallel = [f"{section}.ulysses_sequence_parallel_size=2" for section in sections]
        workers = load(tiny_model(), *ALL_TERMS, *parallel)
        assert_trained_over(workers, model, model, batch, mask)
        # Its only trained token is the second rank's.
        one, mask = with_random_sets(Batch.of_rows([(range(10, 30), [5])]))
        assert_trained_over(workers, model, model, one, mask)


@SLOW
def test_the_compiled_head(tiny_model, monkeypatch):
    monkeypatch.setitem(head.SIZES, "cpu", head.HeadSizes(*[2**20] * 3))
    model, (batch, mask) = stock_model(tiny_model()), with_random_sets(training_batch())
    options = [*ALL_TERMS[:-1], f"{ACTOR}.use_torch_compile=true"]
    with local_workers(
        tiny_model(), *options, worker_class=RecordingWorker, has_images=False
    ) as workers:
        assert_trained_over(workers, model, model, batch, mask)
        compiler = workers.group.worker.training.models["actor"].module.compiler
        assert compiler.failure is None
        assert {head._statistics, head._gradient} <= {variant[0] for variant in compiler._verified}


@SLOW
def test_a_run_with_partial_rollouts_its_resume_and_its_replay(tiny_model, tmp_path):
    """The weights stay as they are, so the tokens of earlier steps must have no gap either."""
    line = [
        *letter_task(tmp_path, tiny_model()),
        *(f"{ROLLOUT}.top_p=0.7", f"{ROLLOUT}.partial.enable=true", f"{ACTOR}.optim.lr=1e-12"),
        *("trainer.save_freq=2", "trainer.save_episodes=[1]", "trainer.total_training_steps=2"),
    ]
    launch(job_of(*line))
    launch(job_of(*line, "trainer.total_training_steps=3"))
    metrics = read_metrics(tmp_path)
    assert max(series(metrics, "rollout_corr/log_prob_abs_diff")) < GAP
    assert len(series(metrics, "kept_sets/bytes_per_token")) == 3

    replay = [f"trainer.replay_episodes={tmp_path}/run/episodes/step_1.npz", f"{ROLLOUT}.top_p=1"]
    launch(job_of(*line, *replay, f"trainer.default_local_dir={tmp_path}/again"))
    [file] = (tmp_path / "again").rglob("metrics.jsonl")
    [norm] = [line["data"]["actor/grad_norm"] for line in read_lines(file)]
    assert norm == pytest.approx(metrics[1]["actor/grad_norm"], rel=1e-4)
