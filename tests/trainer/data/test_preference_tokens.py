"""The tokens of preference rows, against TRL's preprocessing, RL's scorer and real templates."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, decoders, models, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend
from transformers.utils.chat_template_utils import render_jinja_template

from config.errors import UserError
from config.schema import PolicyModelConfig
from rollout.tokenizer import Tokenizer
from tests.support.models import architecture
from tests.support.peers import PEERS, TEMPLATES, needs_peers
from tests.support.preferences import chat, reply, splits_of, token_lists
from tests.trainer.data.test_real_templates import ASK, CALLING, OUTPUT, SPECIAL, TOOL, TURN_ENDS
from trainer.data.examples import Example
from trainer.data.scoring_template import scoring_template, with_defaults
from trainer.episodes.reward_model import RewardModelScorer

pytestmark = needs_peers
SKY = "What colour is the sky?"
BLUE, GREEN = "The sky is blue.", "The sky is green, as the grass is."
SYSTEM = [{"role": "system", "content": "Be brief."}]
FORMS = {
    "text": [
        {"prompt": SKY, "chosen": f" {BLUE}", "rejected": f" {GREEN}"},
        {"prompt": "The sky is ", "chosen": "blue.", "rejected": "green.</s>"},
        {"prompt": "The sky is gr", "chosen": "?", "rejected": "een"},
    ],
    "implicit text": [{"chosen": BLUE, "rejected": GREEN}],
    "messages": [
        {"prompt": prompt, "chosen": reply(BLUE), "rejected": reply(GREEN)}
        for prompt in (chat(SKY), SYSTEM + chat(SKY), chat("Hello", "Hi", SKY))
    ],
    "implicit messages": [{"chosen": chat(SKY, BLUE), "rejected": chat(SKY, GREEN)}],
}
COMMON = ["smollm2", "qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gemma3", "phi4", "glm4moe"]
COMMON += ["deepseek_r1_distill", "deepseekv3", "gptoss"]


def write_tokenizer(folder, name):
    """One with a real template, whose tokens are whole words as those of real models are."""
    template = (TEMPLATES / f"{name}.jinja").read_text()
    special = sorted({*SPECIAL.findall(template)})
    backend = Backend(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\w+|\n+|."), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([SKY, BLUE, GREEN, "a\n\n\nb"], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        extra_special_tokens=special,
    )
    tokenizer.save_pretrained(folder)
    architecture("llama").save_pretrained(folder)
    stops = tokenizer.convert_tokens_to_ids(sorted(TURN_ENDS.intersection(special)))
    Path(folder, "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
    return tokenizer


def prepared_by_trl(trainer, tokenizer, rows):
    from datasets import Dataset

    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    own = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=False)
    return list(trainer._prepare_dataset(own, Dataset.from_list(rows), tokenizer, arguments, "val"))


def parts(batch):
    """Each row's untrained tokens, and its trained ones, which must come last."""
    trained = batch.row_sums(batch.mask).astype(int)
    assert all(
        mask[-count:].all() for mask, count in zip(batch.split(batch.mask), trained, strict=True)
    )
    return [
        (ids[:-count], ids[-count:]) for ids, count in zip(token_lists(batch), trained, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", COMMON)
def test_the_tokens_are_those_of_trl(tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys, "path", [*sys.path, str(PEERS)])
    from trl import DPOTrainer, KTOTrainer, RewardTrainer
    from trl.trainer.dpo_trainer import DataCollatorForPreference

    tokenizer = write_tokenizer(tmp_path, name)

    def batch_of(rows, *overrides, entry="dpo"):
        split = splits_of(tmp_path, tmp_path, rows, *overrides, entry=entry)[0]
        return split.batch(list(range(len(rows))))

    # Where this template opens the thinking, TRL merges its newline into the reply.
    columns = {"chat_template_kwargs": {"enable_thinking": False}} if "think" in name else {}
    for form, written in FORMS.items():
        rows = [row | columns for row in written]
        pairs = prepared_by_trl(DPOTrainer, tokenizer, rows)
        sides = ("chosen_ids", "rejected_ids")
        expected = [(pair["prompt_ids"], pair[side]) for pair in pairs for side in sides]
        assert parts(batch_of(rows)) == expected, form

        limit = len(pairs[0]["prompt_ids"]) + len(pairs[0]["chosen_ids"]) - 1
        if form != "implicit text":
            collated = DataCollatorForPreference(pad_token_id=-1, max_length=limit)(pairs[:1])
            cut = batch_of(rows[:1], f"data.max_length={limit}", "data.truncation=right")
            assert token_lists(cut) == collated["input_ids"].tolist(), form

        scored = prepared_by_trl(RewardTrainer, tokenizer, rows)
        expected = [[*pair[side], 0] for pair in scored for side in sides]
        assert token_lists(batch_of(rows, entry="rm")) == expected, form

        if "prompt" in rows[0]:
            labelled = [
                {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"}
                | columns
                for row in rows
                for side in ("chosen", "rejected")
            ]
            singles = prepared_by_trl(KTOTrainer, tokenizer, labelled)
            expected = [(one["prompt_ids"], one["completion_ids"]) for one in singles]
            assert parts(batch_of(labelled, "preference.loss=kto")) == expected, form


def tokens_in_rl(folder, split, messages, responses):
    """What RL's scorer gives a reward model that has the template which its training exports."""
    exported = PolicyModelConfig(str(folder), custom_chat_template=scoring_template(split))
    fed = []

    def forward(batch, **_):
        fed.extend(token_lists(batch))
        return SimpleNamespace(rewards=batch.mask)

    role = SimpleNamespace(
        tokenizer=lambda: Tokenizer(folder, exported), architecture=lambda: architecture("llama")
    )
    scorer = RewardModelScorer(SimpleNamespace(role=role, forward=forward), 9999)
    scorer.score([Example("", messages, "", None, {})] * len(responses), responses)
    return fed


BRIEF = "data.system_prompt=Brief"
TOOLS = {"tools": [{"type": "function", "function": TOOL}]}
DATED = "data.apply_chat_template_kwargs={date_string:Monday,reasoning_effort:high}"


@pytest.mark.parametrize(
    ("name", "columns", "overrides"),
    [
        ("qwen3", {}, []),
        ("deepseek_r1_distill", {"prompt": SYSTEM + chat("Hello", "Hi", SKY)}, [BRIEF]),
        ("llama3_1", TOOLS, [BRIEF, DATED]),
        ("smollm2", {"prompt": SKY}, [BRIEF]),
        *(
            pytest.param(name, columns, [BRIEF, DATED], marks=pytest.mark.slow)
            for name in COMMON
            for columns in ({}, TOOLS)
            if not columns or re.match("qwen|glm|gptoss", name)
        ),
    ],
)
def test_a_reward_model_trains_on_the_tokens_that_rl_will_give_it(
    tmp_path, name, columns, overrides
):
    write_tokenizer(tmp_path, name)
    texts = [f"<think>\nHm\n</think>\n\n{BLUE}", f"\n{GREEN}</s> 10/10"]
    row = {"prompt": chat("Hello", "Hi", SKY), "chosen": texts[0], "rejected": texts[1]} | columns
    split = splits_of(tmp_path, tmp_path, [row], "data.max_length=9999", *overrides, entry="rm")[0]
    messages = chat(SKY) if row["prompt"] == SKY else row["prompt"]
    assert tokens_in_rl(tmp_path, split, messages, texts) == token_lists(split.batch([0]))


def test_tools_stay_out_of_the_template_unless_all_rows_have_the_same(tmp_path):
    write_tokenizer(tmp_path, "qwen3")
    row = {"prompt": chat(SKY), "chosen": BLUE, "rejected": GREEN}

    def load(rows):
        return splits_of(tmp_path, tmp_path, rows, "data.max_length=9999", entry="rm")[0]

    mixed = load([row | TOOLS, row])
    assert scoring_template(mixed) is None
    assert "differ in their tools" in mixed.summary()[-1]

    # Training may go on from the export, with the same rows.
    first = load([row | TOOLS])
    (tmp_path / "chat_template.jinja").write_text(scoring_template(first))
    assert token_lists(load([row | TOOLS]).batch([0])) == token_lists(first.batch([0]))


ANY_TEXT = st.text(st.sampled_from("{%}#'\"\\\r\n ") | st.characters(codec="utf-8"), min_size=1)
ANY_JSON = st.recursive(
    st.booleans() | st.integers() | st.floats(-1e30, 1e30) | ANY_TEXT,
    lambda inner: st.lists(inner | st.none()) | st.dictionaries(ANY_TEXT, inner),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(ANY_TEXT, ANY_JSON, st.sampled_from(["", "\n", "  ", "  {% if true %}\n{% endif %}"]))
def test_any_default_reaches_the_template_as_if_it_were_given(system_prompt, value, start):
    def rendered(template, messages, **variables):
        return render_jinja_template([messages], chat_template=template, **variables)[0]

    template = start + "{{ messages | tojson }}{{ own | tojson }}"
    exported = with_defaults(template, system_prompt, {"own": value})
    system = [{"role": "system", "content": system_prompt}]
    assert rendered(exported, chat(SKY)) == rendered(template, system + chat(SKY), own=value)
    assert rendered(exported, SYSTEM, own=False) == rendered(template, SYSTEM, own=False)


THOUGHT = "<think>\nPONDER\n</think>\n\nRESULT"
SIDES = {
    "thinking": reply(THOUGHT),
    "reasoning": reply("RESULT", reasoning_content="PONDER"),
    "two turns": chat("", THOUGHT, "AGAIN", "SECOND")[1:],
    "tool": [CALLING, OUTPUT, *reply("RESULT")],
}


@pytest.mark.parametrize(
    "name",
    [
        name if re.match("qwen3$|deepseek_r1", name) else pytest.param(name, marks=pytest.mark.slow)
        for name in COMMON
    ],
)
def test_all_that_the_model_writes_is_trained_and_nothing_else(tmp_path, name):
    tokenizer, refused = write_tokenizer(tmp_path, name), set()
    for kind, side in SIDES.items():
        row = {"prompt": [ASK], "chosen": side, "rejected": reply("WRONG")}
        if kind == "tool" and "deepseek" not in name:
            row["tools"] = [{"type": "function", "function": TOOL}]
        try:
            batch = splits_of(tmp_path, tmp_path, [row], "data.max_length=9999")[0].batch([0])
        except UserError as error:
            assert re.search(r"rows.jsonl, row 1.*chat template", str(error)), kind
            refused.add(kind)
            continue
        assert "QUESTION" in tokenizer.decode(batch.prompts[0].token_ids)
        chosen = batch.take([0])
        trained = tokenizer.decode(chosen.trained(chosen.token_ids))
        written = json.dumps([turn for turn in side if turn["role"] == "assistant"])
        words = r"[A-Z]{4,}"
        assert re.findall(words, trained) == sorted(re.findall(words, written), key=trained.find), (
            kind
        )
    assert refused <= ({"reasoning", "tool"} if name != "qwen3" else set())


def test_a_reply_follows_the_tokens_of_the_generation_prompt_even_if_they_would_merge(tmp_path):
    tokenizer = write_tokenizer(tmp_path, "smollm2")
    row = {"prompt": chat(SKY), "chosen": f"\n\n{BLUE}", "rejected": GREEN}
    batch = splits_of(tmp_path, tmp_path, [row])[0].batch([0])
    prompt = tokenizer.apply_chat_template(chat(SKY), add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(chat(SKY, row["chosen"]))["input_ids"]
    assert whole[: len(prompt)] != prompt
    assert batch.prompts[0].token_ids.tolist() == prompt
    assert tokenizer.decode(token_lists(batch)[0]) == tokenizer.decode(whole)
