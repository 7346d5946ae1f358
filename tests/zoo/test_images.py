"""The families that read images train on them as their stock processors and models do."""

import pytest
import torch
import transformers as tf
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.tokenizer import Tokenizer
from tests.support import naive
from tests.support.launches import ACTOR, ROLLOUT, needs_vllm, verl_row, write_parquet
from tests.support.vision import saved, stock_run
from tests.support.workers import RecordingWorker, local_workers, open_workers
from tests.workers.models.test_vision import ROWS, drawn, responses_to
from tests.workers.test_gradient import TOLERANCE
from tests.workers.test_weight_sync import large_update
from tests.zoo.checkpoints import REFERENCE, stock_model
from tests.zoo.families import BYTES, FAMILIES
from tests.zoo.test_vllm import in_a_new_process, provide_torchvision
from trainer.data.splits import load_splits

READ_IMAGES = [name for name, family in FAMILIES.items() if family.processor]


def options_for(folder):
    rows = [verl_row(text) | {"images": list(map(saved, images))} for text, images in ROWS]
    return [
        f"data.train_files={write_parquet(folder / 'rows.parquet', rows)}",
        "data.max_prompt_length=128",
    ]


def prompts_of(workers, model):
    return drawn(load_splits(workers.config, Tokenizer(model, workers.config.model))[0])


def stock_inputs(model, text, images):
    tokenizer = tf.TokenizersBackend.from_pretrained(model)
    parts = [
        part
        for piece in text.split("<image>")
        for part in ({"type": "image"}, {"type": "text", "text": piece})
    ]
    messages = [{"role": "user", "content": parts[1:]}]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    if "<start_of_turn>" in text:
        processor = tf.Gemma3Processor(
            Gemma3ImageProcessorPil.from_pretrained(model), tokenizer, image_seq_length=4
        )
        found = processor(
            [images] if images else None, text, return_tensors="pt", add_special_tokens=False
        )
        return {name: found[name] for name in ("input_ids", "pixel_values") if name in found}
    found = (
        dict(Qwen2VLImageProcessorPil.from_pretrained(model)(images, return_tensors="pt"))
        if images
        else {}
    )
    for grid in found.get("image_grid_thw", ()):
        text = text.replace(
            "start|><|image_pad|><|v", f"start|>{'<|image_pad|>' * (int(grid.prod()) // 4)}<|v", 1
        )
    return found | {
        "input_ids": tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    }


def check_the_gradient(workers, folder):
    batch = responses_to(prompts_of(workers, folder), (0, 0, 1, 2, 2, 3))
    model = stock_model(folder / REFERENCE)
    picked = []
    batch = batch.with_columns(token_ids=batch.token_ids % BYTES)
    workers.update_actor(batch, lr=0)
    for group_id, response in zip(batch.groups, batch.split(batch.token_ids), strict=True):
        inputs = stock_inputs(folder, *ROWS[group_id])
        assert inputs["input_ids"][0].tolist() == batch.prompts[group_id].token_ids.tolist()
        if model.config.model_type == "gemma3":
            is_image = (inputs["input_ids"] == model.config.image_token_id).long()
            inputs["token_type_ids"] = torch.nn.functional.pad(is_image, (0, len(response)))
        logits = stock_run(model, inputs, response).logits[0, -len(response) - 1 : -1]
        picked.append(logits.log_softmax(-1)[range(len(response)), response.tolist()])
    expected = naive.gradients(model, -(torch.cat(picked) * torch.tensor(batch.advantages)).mean())
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE


def gap_after_an_update(workers, folder):
    episodes = [
        Episode(prompt, sample) for prompt in prompts_of(workers, folder) for sample in range(2)
    ]
    large_update(workers, workers.generator.sample(episodes, Sampling(8), "test"))
    batch = workers.with_old_log_probs(workers.generator.sample(episodes, Sampling(12), "test"))
    return float(abs(batch.old_log_probs - batch.sampler_log_probs).mean())


def test_images(zoo, family, tmp_path):
    if family not in READ_IMAGES:
        pytest.skip("it trains on text alone")
    with local_workers(
        zoo(family), *options_for(tmp_path), worker_class=RecordingWorker
    ) as workers:
        check_the_gradient(workers, zoo(family))
        assert gap_after_an_update(workers, zoo(family)) < 1e-3


@pytest.mark.slow
def test_images_under_sequence_parallelism(zoo, ray_cluster, tmp_path):
    with open_workers(2) as load:
        for family in ("qwen3_5", "gemma3"):
            options = [*options_for(tmp_path), f"{ACTOR}.ulysses_sequence_parallel_size=2"]
            check_the_gradient(load(zoo(family), *options), zoo(family))


def gap_on_vllm(folder, options):
    with local_workers(
        folder, *options, f"{ROLLOUT}.name=vllm", "trainer.precision=bf16"
    ) as workers:
        return gap_after_an_update(workers, folder)


@pytest.mark.slow
@needs_vllm
def test_qwen3_5_reads_images_on_vllm(zoo, tmp_path, monkeypatch):
    provide_torchvision(monkeypatch)
    assert in_a_new_process(gap_on_vllm, zoo("qwen3_5"), options_for(tmp_path)) < 0.02
