"""Images from a file to the gradient and the engines, against the stock processors and models."""

import numpy as np
import pytest
import torch

from rollout.batch import Batch, row_id
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.tokenizer import Tokenizer
from scripts.install_torchvision import FOLDER
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT, needs_vllm, verl_row, write_parquet
from tests.support.vision import (
    VISION_FAMILIES,
    noise,
    saved,
    stock_inputs,
    stock_run,
    stock_vision_model,
)
from tests.support.workers import open_workers
from tests.workers.test_gradient import TOLERANCE
from tests.workers.test_weight_sync import large_update
from trainer.algorithms.metrics import policy_metrics
from trainer.data.splits import load_splits

# The first and last have the same tokens, and must not be taken for each other.
ROWS = [
    ("<image>Why?", [noise(90, 60)]),
    ("No picture", []),
    ("A<image> or <image>", [noise(40, 130, 1), noise(64, 64, 2)]),
    ("<image>Why?", [noise(90, 60, 3)]),
]

# Qwen2.5-VL is given its images as Qwen3-VL is, and `test_the_gradient` checks both.
MAIN_FAMILIES = ["qwen3_vl", "idefics3", pytest.param("qwen2_5_vl", marks=pytest.mark.slow)]


@pytest.fixture(scope="module")
def load(ray_cluster):
    with open_workers(2) as load:
        yield load


def start(load, folder, tmp_path, *options, rows=None, **roles):
    rows = rows or [verl_row(text) | {"images": list(map(saved, images))} for text, images in ROWS]
    file = write_parquet(tmp_path / "rows.parquet", rows)
    workers = load(
        folder, f"data.train_files={file}", "data.max_prompt_length=128", *options, **roles
    )
    return workers, load_splits(workers.config, Tokenizer(folder, workers.config.model))[0]


def drawn(prompts):
    return prompts.prompts(
        {row: row for row in range(len(ROWS))}, [prompts[row] for row in range(len(ROWS))]
    )


def responses_to(prompts, group_ids):
    random = np.random.default_rng(0)
    batch = Batch.of_rows(
        [([0], random.integers(2, 250, 3 + row % 4)) for row in range(len(group_ids))]
    )
    return batch.with_columns(
        prompts={group_id: prompts[group_id] for group_id in group_ids},
        ids=np.array([row_id(group_id, row) for row, group_id in enumerate(group_ids)]),
        advantages=random.normal(size=len(batch.mask)).astype(np.float32),
    )


def stock_outputs(model, folder, batch, read):
    """One row at a time, at the places that predict its response."""
    found = []
    for group_id, response in zip(batch.groups, batch.split(batch.token_ids), strict=True):
        inputs = stock_inputs(
            folder, [{"role": "user", "content": ROWS[group_id][0]}], ROWS[group_id][1]
        )
        assert inputs["input_ids"][0].tolist() == batch.prompts[group_id].token_ids.tolist()
        found.append(read(stock_run(model, inputs, response))[0, -len(response) - 1 : -1])
    return torch.cat(found)


def stock_log_probs(model, folder, batch):
    logits = stock_outputs(model, folder, batch, lambda output: output.logits)
    return logits.log_softmax(-1)[range(len(logits)), batch.token_ids.tolist()]


def count_images(worker):
    from rollout.models.vision import vision_tower

    def count(_, args, kwargs):
        worker.seen += len(kwargs["grid_thw"] if "grid_thw" in kwargs else kwargs["pixel_values"])

    worker.seen = 0
    vision_tower(worker.training.models["actor"].module.network).register_forward_pre_hook(
        count, with_kwargs=True
    )


@pytest.mark.parametrize(
    "group_ids", [(0, 0, 0, 1, 1, 2, 2, 3), (0, 0, 1, 1)], ids=["all", "a rank without images"]
)
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_the_gradient(load, tiny_model, tmp_path, family, group_ids):
    folder = tiny_model(family)
    workers, prompts = start(
        load, folder, tmp_path, f"{MODEL}.enable_gradient_checkpointing={len(group_ids) > 4}"
    )
    assert not workers.models["actor"].info.unpackable_because
    batch, model = responses_to(drawn(prompts), group_ids), stock_vision_model(folder)
    workers.group.run(count_images)
    workers.update_actor(batch, lr=0)
    loss = -(stock_log_probs(model, folder, batch) * torch.tensor(batch.advantages)).mean()
    error = naive.relative_error(
        workers.group.gradients("actor")[0][0], naive.gradients(model, loss)
    )
    assert error < TOLERANCE
    image_inputs = [
        image_input for prompt in batch.prompts.values() for image_input in prompt.image_inputs
    ]
    seen = workers.group.run(lambda worker: worker.seen)
    assert sum(seen) == sum(
        1 if image_input.grid else len(image_input.pixels) for image_input in image_inputs
    ), "once per group"
    assert len(group_ids) > 4 or min(seen) == 0


@pytest.mark.parametrize(
    ("frozen", "lora"),
    [(True, 0), (False, 2), (True, 2), pytest.param(False, 0, marks=pytest.mark.slow)],
)
def test_a_frozen_tower_and_lora_with_a_rank_without_images(
    load, tiny_model, tmp_path, frozen, lora
):
    folder = tiny_model("qwen3_vl")
    options = [f"{ACTOR}.freeze_vision_tower={frozen}", f"{MODEL}.lora_rank={lora}"]
    workers, prompts = start(load, folder, tmp_path, *options, "algorithm.use_kl_in_reward=true")
    batch = workers.with_ref_log_probs(responses_to(drawn(prompts), (0, 0, 1, 1)))
    workers.update_actor(batch, lr=0.01)
    workers.models.actor.export(tmp_path / "trained")
    before, after = stock_vision_model(folder), stock_vision_model(tmp_path / "trained")
    changed = {
        name
        for name, weight in after.named_parameters()
        if not weight.equal(before.get_parameter(name))
    }
    assert any("language_model" in name for name in changed)
    assert any("visual" in name for name in changed) != frozen
    for model, column in (
        (before, batch.ref_log_probs),
        (after, workers.with_old_log_probs(batch).old_log_probs),
    ):
        np.testing.assert_allclose(
            stock_log_probs(model, tmp_path / "trained", batch).detach(), column, atol=1e-4
        )


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_critic_and_sft_with_an_image_in_a_later_turn(load, tiny_model, tmp_path, family):
    folder, model = tiny_model(family), stock_vision_model(tiny_model(family))
    workers, prompts = start(load, folder, tmp_path, critic=folder)
    batch = responses_to(drawn(prompts), (0, 1, 2, 2))
    zeros = np.zeros(len(batch.mask), np.float32)
    workers.update_critic(batch.with_columns(values=zeros, returns=batch.advantages), lr=0)
    hidden = stock_outputs(model.base_model, folder, batch, lambda output: output.last_hidden_state)
    expected = -(hidden * torch.tensor(batch.advantages)[:, None]).mean(0, keepdim=True)
    torch.testing.assert_close(
        workers.group.gradients("critic")[0][0]["score.weight"], expected, atol=1e-4, rtol=0
    )

    talk = [
        {"role": role, "content": text}
        for role, text in zip(
            ["user", "assistant"] * 2, ["<image>A", "1", "B<image>", "2"], strict=True
        )
    ]
    rows = [
        {"messages": talk, "images": [saved(image) for image in images]}
        for images in (ROWS[2][1], ROWS[2][1][::-1])
    ]
    workers, examples = start(
        load, folder, tmp_path, "data.max_length=256", rows=rows, supervised=True
    )
    workers.update_actor(examples.batch([0, 1]), lr=0)
    losses = []
    for images in (ROWS[2][1], ROWS[2][1][::-1]):
        inputs = stock_inputs(folder, talk, images, ask=False)
        ids, log_probs = inputs["input_ids"][0], stock_run(model, inputs).logits[0].log_softmax(-1)
        ends = (ids == 1).nonzero()[1::2, 0]
        losses += [-log_probs[place - 1, ids[place]] for place in (*ends, *(ends - 1))]
    expected = naive.gradients(model, torch.stack(losses).mean())
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE


def check_the_gap(load, folder, tmp_path, engine):
    workers, prompts = start(load, folder, tmp_path, f"{ROLLOUT}.name={engine}")
    episodes = [Episode(prompt, sample) for prompt in drawn(prompts) for sample in range(8)]
    for is_last in (False, True):
        batch = workers.with_old_log_probs(
            workers.generator.sample(episodes, Sampling(24, tuple(range(10))), "test")
        )
        assert (
            policy_metrics(batch, workers.config.correction)["rollout_corr/log_prob_abs_diff"]
            < 1e-3
        )
        if not is_last:
            large_update(workers, batch)


@pytest.mark.parametrize(
    ("family", "engine"),
    [
        *((family, "hf") for family in VISION_FAMILIES),
        pytest.param("idefics3", "vllm", marks=[needs_vllm, pytest.mark.slow]),
    ],
)
def test_the_gap(load, tiny_model, tmp_path, family, engine):
    check_the_gap(load, tiny_model(family), tmp_path, engine)


def test_an_image_token_in_a_response_is_just_a_token(load, tiny_model, tmp_path):
    workers, prompts = start(load, tiny_model("qwen3_vl"), tmp_path)
    batch = responses_to(drawn(prompts), (0, 3))
    before = workers.with_old_log_probs(batch).old_log_probs
    batch.token_ids[1] = prompts.encoder.images.token_id
    after = workers.with_old_log_probs(batch).old_log_probs
    assert np.flatnonzero(abs(after - before) > 1e-5).tolist() == [1, 2]


@pytest.mark.slow
@needs_vllm
@pytest.mark.skipif(not FOLDER.exists(), reason="`make test-slow` installs torchvision")
def test_the_gap_of_qwen_on_vllm(ray_cluster, tiny_model, tmp_path):
    with open_workers(2, first_on_path=FOLDER) as load:
        for family in VISION_FAMILIES[:2]:
            check_the_gap(load, tiny_model(family), tmp_path, "vllm")
