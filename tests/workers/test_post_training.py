"""SFT, LoRA, reward models and distillation, sharded and packed, against transformers and peft."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as tf

from rollout.batch import Batch, objects
from rollout.tokenizer import Tokenizer
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT
from tests.support.models import (
    VOCABULARY,
    architecture,
    byte_tokenizer,
    stock_adapted,
    stock_critic,
    stock_model,
    write_adapter,
    write_chat_model,
    write_classifier,
)
from tests.support.workers import open_workers
from tests.workers.test_gradient import TOLERANCE, expected_actor_gradient, training_batch
from trainer.algorithms.sft import Sft
from trainer.data.examples import Example
from trainer.data.mixed_rows import MixedRows
from trainer.data.splits import load_splits
from trainer.episodes.reward_model import RewardModelScorer

DISTIL = f"{ACTOR}.self_distillation"
SDPO = [f"{ACTOR}.policy_loss.loss_mode=sdpo", f"{ROLLOUT}.n=2", f"{ROLLOUT}.temperature=0.7"]
BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu=45"


@pytest.fixture(scope="module")
def load(ray_cluster):
    with open_workers(2) as load:
        yield load


def gradient_of(workers, role="actor"):
    return workers.group.gradients(role)[0][-1]


def test_sft_equals_stock_transformers_with_labels(load, tmp_path):
    model = write_chat_model(tmp_path / "model")
    chats = [
        ["Hi", "Hello"],
        ["Two?", "2", "Three?", "It is 3."],
        ["Hi", "Ho"],
        ["A long question", "Yes"],
    ]
    rows = [
        [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(chat)]
        for chat in chats
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"messages": row} for row in rows]))
    workers = load(model, f"data.train_files={tmp_path}/chats.json", BUDGET, supervised=True)
    tokenizer = Tokenizer(model, workers.config.model, learns_turn_end=True)
    examples, _ = load_splits(workers.config, tokenizer)
    metrics = workers.update_actor(examples.batch([0, 1, 2, 3]), lr=0)

    ids, labels = [], []
    for row in rows:  # A reply's bytes and its end token are followed by a line break.
        ids.append(torch.tensor(tokenizer.backend.apply_chat_template(row)["input_ids"]))
        labels.append(torch.full_like(ids[-1], -100))
        for turn in range(1, len(row), 2):
            end = len(tokenizer.backend.apply_chat_template(row[: turn + 1])["input_ids"]) - 1
            span = slice(end - len(row[turn]["content"]) - 1, end)
            labels[-1][span] = ids[-1][span]
    pad, stock = torch.nn.utils.rnn.pad_sequence, stock_model(model)
    padded_labels = pad(labels, batch_first=True, padding_value=-100)
    loss = stock(pad(ids, batch_first=True), labels=padded_labels).loss
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=1e-5)
    in_threes = Sft(workers.config.with_values({"data.train_batch_size": 3}), workers.models)
    assert in_threes.validate(SimpleNamespace(validation_rows=MixedRows({"": examples})), 0) == {
        "val/loss": pytest.approx(loss.item(), rel=1e-5)
    }
    assert naive.relative_error(gradient_of(workers), naive.gradients(stock, loss)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "settings", "option"),
    [
        ("llama", {}, f"{MODEL}.enable_gradient_checkpointing=true"),
        (
            "qwen2",
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}},
            f"{ACTOR}.fsdp_config.reshard_after_forward=true",
        ),
        ("qwen3_moe", {"target_modules": ["layers.1.self_attn.v_proj"]}, "trainer.seed=2"),
    ],
)
def test_lora_from_an_adapter_equals_peft(load, tiny_model, tmp_path, family, settings, option):
    base = tiny_model(family)
    adapter = write_adapter(tmp_path / "adapter", base, **settings)
    workers = load(
        base,
        f"{MODEL}.lora_adapter_path={adapter}",
        "algorithm.use_kl_in_reward=true",
        BUDGET,
        option,
    )
    batch, stock = training_batch(), stock_adapted(stock_model(base), adapter)
    mask = naive.padded(batch, batch.mask)
    assert workers.group.run(lambda worker: list(worker.training.models))[0] == ["actor"]
    reference = naive.padded(batch, workers.with_ref_log_probs(batch).ref_log_probs)
    torch.testing.assert_close(
        reference, naive.log_probs_and_entropy(stock_model(base), batch)[0] * mask
    )

    workers.update_actor(batch, lr=0.01)
    error = naive.relative_error(gradient_of(workers), expected_actor_gradient(stock, batch))
    assert error < TOLERANCE
    workers.models.actor.export(tmp_path / "merged")
    trained = naive.padded(batch, workers.with_old_log_probs(batch).old_log_probs)
    merged = naive.log_probs_and_entropy(stock_model(tmp_path / "merged"), batch)[0] * mask
    torch.testing.assert_close(merged, trained, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        naive.padded(batch, workers.with_ref_log_probs(batch).ref_log_probs), reference
    )


def test_a_critic_trains_its_adapter_and_its_head(load, tiny_model):
    import peft

    critic, batch = tiny_model(critic=True), training_batch()
    options = [
        "critic.model.lora_rank=4",
        "critic.model.exclude_modules=.*mlp.*",
        "critic.cliprange_value=99",
        BUDGET,
    ]
    workers = load(tiny_model(), *options, critic=critic)
    start = workers.group.run(lambda worker: worker.training.models["critic"].full_adapter())[0]
    workers.update_critic(batch, lr=0)

    stock = stock_critic(critic)
    adapted = peft.get_peft_model(
        stock, peft.LoraConfig(r=4, lora_alpha=16, target_modules=r".*\.[qkvo]_proj")
    )
    assert not peft.set_peft_model_state_dict(adapted, start).unexpected_keys
    stock.score.requires_grad_()
    losses = (naive.values(stock, batch) - naive.padded(batch, batch.returns)) ** 2 / 2
    expected = naive.gradients(stock, naive.average(losses, naive.padded(batch, batch.mask)))
    assert naive.relative_error(gradient_of(workers, "critic"), expected) < TOLERANCE


def test_in_bf16_only_what_trains_is_held_in_fp32(load, tiny_model):
    def kinds(worker):
        parameters = [
            pair
            for model in worker.training.models.values()
            for pair in model.module.named_parameters()
        ]
        return {
            ("lora_" in name or "score" in name, p.requires_grad, p.dtype) for name, p in parameters
        }

    options = [f"{MODEL}.lora_rank=2", "critic.model.lora_rank=2", "trainer.precision=bf16", BUDGET]
    workers = load(tiny_model("qwen3_moe"), *options, critic=tiny_model(critic=True))
    assert workers.update_actor(training_batch(), lr=0.01)["actor/grad_norm"] > 0
    assert workers.update_critic(training_batch(), lr=0.01)["critic/grad_norm"] > 0
    found = workers.group.run(kinds)[0]
    assert found == {(True, True, torch.float32), (False, False, torch.bfloat16)}


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("qwen3", {"pad_token_id": 259}), ("gemma2", {}), ("bert", {})],
)
def test_a_reward_models_scores_equal_stock_transformers(
    load, tiny_model, tmp_path, family, changes
):
    folder = write_classifier(tmp_path, family, **changes)
    workers = load(
        tiny_model(), "reward_model.enable=true", f"reward_model.model.path={folder}", BUDGET
    )
    assert bool(workers.models["reward"].info.unpackable_because) == (family in ("gemma2", "bert"))
    first, second = (
        Example("", [{"role": "user", "content": text}], "", None, {})
        for text in ("Why?", "How so?")
    )
    examples = [first, first, first, second, first]
    responses = ["Because.", "", "Because.", "Like this, é", "No"]
    stock = tf.AutoModelForSequenceClassification.from_pretrained(
        folder, attn_implementation="eager"
    ).eval()
    chats = [
        [*one.messages, {"role": "assistant", "content": text}]
        for one, text in zip(examples, responses, strict=True)
    ]
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    expected = [
        stock(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        for chat in chats
    ]
    scores = RewardModelScorer(workers.models["reward"], None).score(examples, responses)
    assert scores == pytest.approx(expected, abs=1e-5)


def taught_batch():
    """Siblings share a teacher's prompt or have their own, and four rows have none."""
    batch, random = training_batch(), np.random.default_rng(5)
    prompts = [random.integers(2, VOCABULARY, length) for length in (0, 9, 20, 14)]
    return batch.with_columns(
        teacher_prompts=objects([prompts[n] for n in (1, 1, 2, 0, 3, 0, 0, 0, 2, 1, 3, 3, 1)])
    )


def expected_sdpo_gradient(student, teacher_logits, batch, k, alpha, tail=True, mode="token-mean"):
    """In probabilities, as the method is published. With k = 0 it is the sampled-token form."""
    p = (naive.logits(student, batch).double() / 0.7).softmax(-1)
    q = (teacher_logits.double() / 0.7).softmax(-1).detach()
    if k is not None:
        chosen = p.topk(k).indices if k else naive.padded(batch, batch.token_ids).long()[..., None]
        p, q = p.gather(-1, chosen), q.gather(-1, chosen)
    if k:
        p, q = (
            torch.cat([x, 1 - x.sum(-1, True)], -1) if tail else x / x.sum(-1, True) for x in (p, q)
        )

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    m = (1 - alpha) * p + alpha * q
    losses = {0: kl(q, p), 1: kl(p, q)}.get(alpha, (1 - alpha) * kl(p, m) + alpha * kl(q, m))
    losses = ((p / q).log().detach() * p.log())[..., 0] if k == 0 else losses
    mask = naive.padded(batch, batch.mask)
    taught = torch.tensor([len(prompt) > 0 for prompt in batch.teacher_prompts])[:, None]
    if mode == "token-mean":
        return naive.gradients(student, naive.average(losses, mask & taught))
    return naive.gradients(student, naive.average(losses * taught, mask, mode))


def on_teacher_prompts(model, batch):
    return naive.logits(
        model, batch.with_prompts([[*prompt] or [5] for prompt in batch.teacher_prompts])
    )


def with_tiny_chunks(_):
    from workers.models import head

    head.SIZES["cpu"] = head.HeadSizes(
        chunk=24 * VOCABULARY, piece=5 * VOCABULARY, kept=24 * VOCABULARY
    )


# The settings of each family's case, and what they mean in the formula.
SDPO_CASES = {
    "llama": (["distillation_topk=7"], {"k": 7, "alpha": 0.5}),
    "qwen3": (
        ["distillation_topk=7", "alpha=0", "distillation_add_tail=false"],
        {"k": 7, "alpha": 0, "tail": False},
    ),
    "gemma2": (["distillation_topk=null", "alpha=0.25"], {"k": None, "alpha": 0.25}),
    "qwen2": (
        ["full_logit_distillation=false", "alpha=1"],
        {"k": 0, "alpha": 1, "mode": "seq-mean-token-mean"},
    ),
}


@pytest.mark.parametrize(
    ("family", "teacher"),
    [
        ("llama", "ema"),
        ("qwen3", "trust-region"),
        ("gemma2", "trust-region"),
        ("qwen2", "ema"),
        pytest.param("llama", "trust-region", marks=pytest.mark.slow),
        pytest.param("qwen3", "ema", marks=pytest.mark.slow),
        pytest.param("gemma2", "ema", marks=pytest.mark.slow),
        pytest.param("qwen2", "trust-region", marks=pytest.mark.slow),
    ],
)
def test_sdpo_over_two_steps(load, tiny_model, family, teacher):
    options, form = SDPO_CASES[family]
    own = [
        f"{DISTIL}.{option}"
        for option in (*options, f"teacher_regularization={teacher}", "teacher_update_rate=0.3")
    ]
    workers = load(
        tiny_model(family),
        *SDPO,
        BUDGET,
        *own,
        f"{ACTOR}.loss_agg_mode={form.get('mode', 'token-mean')}",
    )
    workers.group.run(with_tiny_chunks)
    batch, student = taught_batch(), stock_model(tiny_model(family))
    slow, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters(), lr=1e-3)
    for step in range(2):
        metrics = workers.update_actor(batch, lr=1e-3)
        logits = on_teacher_prompts(slow, batch)
        logits = (
            logits if teacher == "ema" else 0.7 * logits + 0.3 * on_teacher_prompts(student, batch)
        )
        expected = expected_sdpo_gradient(student, logits, batch, **form)
        assert naive.relative_error(gradient_of(workers), expected) < TOLERANCE * (1 + 19 * step)
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1)
        optimizer.step()
        for theirs, ours in zip(slow.parameters(), student.parameters(), strict=True):
            theirs.data += 0.3 * (teacher == "ema") * (ours.data - theirs.data)
    assert metrics["actor/skipped_rows_ratio"] == pytest.approx(4 / 13)


def test_a_frozen_teacher_of_another_shape_sees_the_plain_prompt(load, tiny_model, tmp_path):
    teacher = architecture("qwen2", hidden_size=64, vocab_size=VOCABULARY + 8)
    tf.AutoModelForCausalLM.from_config(teacher).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    adapter = write_adapter(tmp_path / "adapter", tiny_model())
    options = [
        f"{DISTIL}.teacher_path={tmp_path}",
        f"{DISTIL}.alpha=1",
        f"{MODEL}.lora_adapter_path={adapter}",
    ]
    workers, batch = load(tiny_model(), *SDPO, BUDGET, *options), training_batch()
    workers.update_actor(batch, lr=0)
    logits = naive.logits(stock_model(tmp_path), batch)[..., :VOCABULARY]
    every_row = batch.with_columns(teacher_prompts=objects([[1]] * len(batch)))
    expected = expected_sdpo_gradient(
        stock_adapted(stock_model(tiny_model()), adapter), logits, every_row, 100, 1
    )
    assert naive.relative_error(gradient_of(workers), expected) < TOLERANCE


@pytest.mark.parametrize("top_k", [7, None])
def test_distillation_in_bf16_has_an_fp32_teacher_and_no_matrix_of_all_logits(
    load, tiny_model, top_k
):
    def watch(worker):
        from torch.utils._python_dispatch import TorchDispatchMode
        from torch.utils._pytree import tree_leaves

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                result = operation(*args, **kwargs or {})
                shapes = [
                    leaf.shape
                    for leaf in tree_leaves(result)
                    if torch.is_tensor(leaf) and leaf.ndim > 1
                ]
                worker.rows |= {shape[:-1].numel() for shape in shapes if shape[-1] == VOCABULARY}
                return result

        def watched(*arguments, backward=worker.training.learners["actor"]._backward):
            with Watch():
                return backward(*arguments)

        worker.rows, worker.training.learners["actor"]._backward = set(), watched
        return {
            parameter.dtype for parameter in worker.training.models["teacher"].module.parameters()
        }

    workers = load(
        tiny_model(), *SDPO, "trainer.precision=bf16", f"{DISTIL}.distillation_topk={top_k}"
    )
    workers.group.run(with_tiny_chunks)
    assert workers.group.run(watch)[0] == {torch.float32}
    assert workers.update_actor(taught_batch(), lr=0.01)["actor/grad_norm"] > 0
    hidden_size = 128  # The head's transposed weight.
    assert (
        max(workers.group.run(lambda worker: worker.rows)[0] - {hidden_size})
        <= 24
        < taught_batch().mask.sum() / 3
    )


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_restarted_context_trains_as_a_sequence_of_its_own(load, tiny_model, family):
    contexts = [
        ([3, 4], [5, 6, 7]),
        ([8, 9, 10], [11, 12]),
        ([13], [14]),
        ([3, 4], [15, 16]),
        ([17, 18], [19, 20]),
    ]
    apart = Batch.of_rows(contexts).with_columns(
        advantages=np.repeat(np.float32([1, -2, 3]), [6, 2, 2])
    )
    joined = Batch.of_rows(
        [([3, 4], [*range(5, 15)]), ([3, 4], [15, 16]), ([3, 4], [17, 18, 19, 20])]
    )
    mask = ~np.isin(joined.token_ids, [8, 9, 10, 13, 17, 18])
    restarts = np.isin(joined.token_ids, [8, 13, 17])
    advantages = joined.spread(np.float32([1, -2, 3]))
    workers = load(tiny_model(family))
    workers.update_actor(
        joined.with_columns(mask=mask, restarts=restarts, advantages=advantages), lr=0
    )
    expected = expected_actor_gradient(stock_model(tiny_model(family)), apart)
    assert naive.relative_error(gradient_of(workers), expected) < TOLERANCE
