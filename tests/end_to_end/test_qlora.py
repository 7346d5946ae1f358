"""QLoRA in whole launches: resuming, the exports, an evaluation, other modes and a rehearsal."""

import json
import math

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from config.errors import UserError
from tests.end_to_end.test_post_training import REWARD_WITH_FEEDBACK, SDPO
from tests.end_to_end.test_preferences import as_conversation, stock_scores
from tests.end_to_end.test_rehearsal import table_of
from tests.support import naive
from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    RAY,
    ROLLOUT,
    letter_task,
    needs_vllm,
    read_lines,
    read_metrics,
    resumed_copy,
    series,
    train,
)
from tests.support.models import stock_model, write_chat_model
from tests.support.preference_runs import pair_rows, preference_task
from tests.support.simulated_cuda import simulated_cuda
from tests.support.tasks import COLOCATED, SEPARATE, image_task
from tests.workers.test_qlora import QLORA, findings, from_files, stock_4bit, stock_qlora
from trainer import doctor, evaluate, export

SHORT = [*QLORA, "data.train_batch_size=4", f"{ROLLOUT}.n=4", "trainer.total_training_steps=3"]


def test_a_run_resumes_exactly_and_every_export_is_the_trained_model(tmp_path, tiny_model):
    base, run = tiny_model(), tmp_path / "run"
    line = [*letter_task(tmp_path, base), *SHORT, "trainer.save_freq=1"]
    train(*line)
    metrics = read_metrics(tmp_path)
    assert max(series(metrics, GAP)) < 1e-4
    resumed = resumed_copy(line, tmp_path, 1)
    assert series(resumed, "actor/grad_norm") == series(metrics, "actor/grad_norm")
    with pytest.raises(UserError, match=r"was trained with \S+load_in_4bit=True"):
        train(*line, f"{MODEL}.load_in_4bit=false", "trainer.total_training_steps=4")

    export.main([str(run), f"{tmp_path}/adapter", "--adapter"])
    on_adapter = f"{MODEL}.lora_adapter_path={tmp_path}/adapter"
    assert "gives another model" in findings(base, on_adapter)
    assert "gives another model" not in findings(base, on_adapter, *QLORA)
    export.main([str(run), f"{tmp_path}/merged", "--dtype=fp32"])
    export.main([str(run), f"{tmp_path}/bf16"])
    start, trained, *merged = (
        naive.logits(model, naive.random_batch())
        for model in (
            stock_4bit(base),
            stock_qlora(base, tmp_path / "adapter"),
            stock_model(tmp_path / "merged"),
            stock_model(run / "global_step_3/actor/huggingface"),
        )
    )
    assert (trained - start).abs().max() > 0.1
    torch.testing.assert_close(merged, [trained] * 2, atol=1e-4, rtol=0)
    weights = dict(stock_model(tmp_path / "merged").named_parameters())
    torch.testing.assert_close(from_files(tmp_path / "merged"), weights)
    assert naive.relative_error(from_files(tmp_path / "bf16"), weights) < 0.005


@pytest.mark.slow
def test_an_evaluation_gets_the_trained_model_in_each_form(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), *SHORT]
    train(*line)
    adapter = tmp_path / "run/global_step_3/actor/lora_adapter"
    forms = {
        "merged": [f"{MODEL}={{path:'{tmp_path}/run',load_in_4bit:false,lora_rank:0}}"],
        "merged in 4 bits": [f"{MODEL}={{path:'{tmp_path}/run',lora_rank:0}}"],
        "adapter": [f"{MODEL}={{lora_adapter_path:'{adapter}',lora_rank:0}}"],
        "other base": [f"{MODEL}={{lora_adapter_path:'{adapter}',load_in_4bit:false,lora_rank:0}}"],
    }
    outputs = []
    for name, overrides in forms.items():
        sampled = f"{ROLLOUT}.val_kwargs={{n:8,temperature:1,do_sample:true}}"
        evaluate.main([*line, *overrides, sampled, f"--out={tmp_path / name}"])
        outputs.append([one["output"] for one in read_lines(tmp_path / name / "samples.jsonl")])
    assert outputs[0] == outputs[1] == outputs[2] != outputs[3]


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_ranks(ray_cluster, tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), *SHORT, "trainer.save_freq=1"]
    train(*line, RAY, "trainer.n_gpus_per_node=2")
    expected = series(read_metrics(tmp_path), "actor/grad_norm")
    assert series(resumed_copy(line, tmp_path, 1), "actor/grad_norm") == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        COLOCATED,
        SEPARATE,
        pytest.param([*SEPARATE, f"{ROLLOUT}.name=vllm"], marks=needs_vllm),
        SDPO,
        ["algorithm.adv_estimator=gae", "critic.model={lora_rank:4,load_in_4bit:true}"],
    ],
    ids=["colocated", "separate", "separate vllm", "sdpo", "ppo"],
)
def test_other_modes_and_algorithms(request, tmp_path, tiny_model, messages, options):
    if RAY in options:
        request.getfixturevalue("ray_cluster")
    train(*letter_task(tmp_path, tiny_model(), REWARD_WITH_FEEDBACK), *SHORT, *options)
    assert "The engine's log-probs are the trainer's" in messages.text
    metrics = read_metrics(tmp_path)
    assert series(metrics, GAP)[0] < 1e-3
    assert max(series(metrics, "actor/grad_norm")) > 0


@pytest.mark.slow
def test_a_vision_tower_stays_as_it_is(tmp_path, tiny_model):
    base = tiny_model("qwen2_5_vl")
    train(*image_task(tmp_path, base), *SHORT)
    assert max(series(read_metrics(tmp_path), GAP)) < 1e-3
    exported = tmp_path / "run/global_step_3/actor/huggingface"
    assert json.loads((exported / "config.json").read_text())["trained_from_nf4"]
    first, last = (from_files(folder, is_4bit=False) for folder in (base, exported))
    changed = {name for name, weight in from_files(base).items() if not weight.equal(first[name])}
    assert changed and all("language_model.layers" in name for name in changed)
    torch.testing.assert_close(from_files(exported), last)


@pytest.mark.slow
def test_a_rehearsal_runs_in_4_bits_also_from_an_earlier_run(tmp_path, tiny_model, capsys):
    line = [*letter_task(tmp_path, tiny_model()), *SHORT]
    train(*line)
    capsys.readouterr()
    later = [f"{MODEL}.path={tmp_path}/run", f"trainer.default_local_dir={tmp_path}/later"]
    doctor.main(["--rehearse", *line, *later, f"{ACTOR}.use_kl_loss=true"])
    table = table_of(capsys.readouterr().out)
    assert {table[stage][0] for stage in ("weight sync", "update", "resume")} == {"pass"}


ROWS = pair_rows(8)


def two_steps_on_pairs(folder, model, entry, *overrides):
    """Return the metrics of a run that is resumed after step 1, and validates on its own rows."""
    line = [
        *preference_task(folder, model, ROWS, entry),
        f"data.val_files={folder}/rows.jsonl",
        "model={lora_rank:4,load_in_4bit:true}",
        *overrides,
    ]
    for steps in (1, 2):
        train(*line, f"trainer.total_training_steps={steps}")
    return read_metrics(folder)


def chosen_token_ids(folder):
    """Yield each chosen conversation's tokens, and the length of its prompt."""
    render = tf.AutoTokenizer.from_pretrained(folder).apply_chat_template
    for row in ROWS:
        prompt = render(row["prompt"], add_generation_prompt=True)["input_ids"]
        yield render(as_conversation(row, "chosen"), return_tensors="pt")["input_ids"], len(prompt)


@torch.no_grad()
def mean_chosen_log_prob(model, folder):
    total = 0.0
    for ids, start in chosen_token_ids(folder):
        logits = model(ids).logits[0, start - 1 : -1]
        total -= torch.nn.functional.cross_entropy(logits, ids[0, start:], reduction="sum").item()
    return total / len(ROWS)


@pytest.mark.slow
def test_dpo_equals_stock_and_a_later_stage_starts_from_it(tmp_path):
    base = write_chat_model(tmp_path / "base")
    metrics = two_steps_on_pairs(tmp_path / "first", base, "dpo")
    trained = stock_qlora(base, tmp_path / "first/run/global_step_2/actor/lora_adapter")
    before, after = (mean_chosen_log_prob(model, base) for model in (stock_4bit(base), trained))
    assert abs(after - before) > 0.1
    assert metrics[1]["train/loss"] == pytest.approx(math.log(2))
    assert metrics[2]["val/chosen_log_prob"] == pytest.approx(after, abs=1e-4)
    assert metrics[2]["val/chosen_reward"] == pytest.approx(0.1 * (after - before), abs=1e-4)
    later = two_steps_on_pairs(tmp_path / "later", tmp_path / "first/run", "dpo")
    assert later[0]["val/chosen_log_prob"] == pytest.approx(after, abs=1e-4)


@pytest.mark.slow
def test_a_reward_model_keeps_its_head_in_every_form(tmp_path):
    base, first = write_chat_model(tmp_path / "base"), tmp_path / "first/run"
    expected = two_steps_on_pairs(first.parent, base, "rm")[2]["val/chosen_reward"]
    assert abs(expected) > 0.01

    # The base has no head, so it comes from the adapter.
    stock = stock_4bit(base, tf.AutoModelForSequenceClassification, num_labels=1)
    adapter = first / "global_step_2/actor/lora_adapter"
    stock = peft.PeftModel.from_pretrained(stock, adapter).train()
    scores = [stock(ids).logits.item() for ids, _ in chosen_token_ids(base)]
    assert sum(scores) / len(ROWS) == pytest.approx(expected, abs=1e-5)

    export.main([str(first), f"{tmp_path}/merged", "--dtype=fp32"])
    for folder in (first / "global_step_2/actor/huggingface", tmp_path / "merged"):
        scores = stock_scores(folder, [as_conversation(row, "chosen") for row in ROWS])
        assert scores.mean().item() == pytest.approx(expected, abs=1e-5)
    later = two_steps_on_pairs(tmp_path / "later", first, "rm")
    assert later[0]["val/chosen_reward"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["dpo", "rm"])
def test_a_gpu_without_bf16_follows_a_cpu_in_fp32(tmp_path, messages, entry):
    base = write_chat_model(tmp_path / "base")
    expected = two_steps_on_pairs(tmp_path / "cpu", base, entry)
    with simulated_cuda(capability=(7, 5)):
        found = two_steps_on_pairs(tmp_path, base, entry, "trainer={device:cuda,precision:auto}")
    assert "computing in float16" in messages.text
    for name in ("train/grad_norm", "val/margin"):
        assert found[2][name] == pytest.approx(expected[2][name], rel=0.05)

    export.main([str(tmp_path / "run"), f"{tmp_path}/merged"])
    final = tmp_path / "run/global_step_2/actor/huggingface"
    exported, saved = (load_file(one / "model.safetensors") for one in (tmp_path / "merged", final))
    assert {weight.dtype for weight in exported.values()} == {torch.float16}
    torch.testing.assert_close(exported, saved, atol=0, rtol=0)
