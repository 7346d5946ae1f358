"""Under each of trl's chat templates, all of a row reaches the model, or the row is refused."""

import functools
import json
import re
from contextlib import nullcontext

import pytest

from config.errors import UserError
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, config_with, job_of, verl_row
from tests.support.models import architecture, byte_tokenizer
from tests.support.peers import TEMPLATES, needs_peers
from trainer.data import turns
from trainer.data.splits import load_splits

pytestmark = needs_peers
# The others are variants of these.
NAMES = sorted(
    file.stem
    for file in TEMPLATES.glob("*.jinja")
    if not re.search(r"_training|_v\d|idefics|llava|smolvlm", file.stem)
)
COMMON = (
    "deepseek_r1_distill|deepseekv3|gemma[34]|glm4moe|gptoss|llama3_1|phi4|smollm2"
    "|qwen(2_5|3|3_5_nothink|3_5_think)"
)
NAMES = [
    pytest.param(name, marks=() if re.fullmatch(COMMON, name) else pytest.mark.slow)
    for name in NAMES
]
SPECIAL = re.compile(
    r"<\|[\w\u2581]+\|>|<\uff5c[\w\u2581]+\uff5c>|<\|\w+>|<\w+\|>|<\w+_of_turn>|</?think>"
)
TURN_ENDS = {
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<turn|>",
    "<|return|>",
    "<|call|>",
}
GLM_TURN_ENDS = {"<|user|>", "<|observation|>"}


def message(role, content, **fields):
    return {"role": role, "content": content, **fields}


ASK, REPLY = message("user", "QUESTION"), message("assistant", "RESULT")
CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "LOOKUP", "arguments": '{"city": "OSLO"}'},
}
CALLING = message("assistant", "", tool_calls=[CALL])
OUTPUT = message("tool", "SUNNY", tool_call_id="a1b2c3d4e", name="LOOKUP")
TOOL = {
    "name": "LOOKUP",
    "description": "FORECAST",
    "parameters": {"type": "object", "properties": {}},
}
ROWS = {
    "plain": {"messages": [ASK, REPLY, message("user", "AGAIN"), message("assistant", "SECOND")]},
    "human": {"messages": [message("Human", "QUESTION"), message("gpt", "RESULT")]},
    "developer": {"messages": [message("developer", "RULES"), ASK, REPLY]},
    "unknown role": {"messages": [ASK, message("narrator", "ASIDE"), REPLY]},
    "late system": {"messages": [ASK, REPLY, message("system", "RULES"), ASK, REPLY]},
    "system column": {"system": "RULES", "messages": [ASK, REPLY]},
    "reasoning": {
        "messages": [
            ASK,
            REPLY | {"reasoning_content": "PONDER"},
            ASK,
            message("assistant", "SECOND"),
        ]
    },
    "inline thinking": {
        "messages": [ASK, message("assistant", "<think>\nPONDER\n</think>\n\nRESULT")]
    },
    "call": {"messages": [ASK, CALLING, OUTPUT, REPLY]},
    "thinking call": {"messages": [ASK, CALLING | {"thinking": "PONDER"}, OUTPUT, REPLY]},
    "talking call": {"messages": [ASK, CALLING | {"content": "WAIT"}, OUTPUT, REPLY]},
    "tools": {
        "tools": [{"type": "function", "function": TOOL}],
        "messages": [ASK, CALLING, OUTPUT, REPLY],
    },
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    file = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    line = [f"data.train_files={file}", f"{MODEL}.path=model"]
    configs = {
        True: job_of("--entry=sft", *line, "data.max_length=9999"),
        False: config_with(*line, "data.max_prompt_length=9999"),
    }

    @functools.cache
    def tokenizer_of(name, sft):
        folder, template = tmp_path_factory.mktemp(name), (TEMPLATES / f"{name}.jinja").read_text()
        special = sorted({*SPECIAL.findall(template)})
        backend = byte_tokenizer(template, special)
        backend.save_pretrained(folder)
        architecture("llama").save_pretrained(folder)
        ends = GLM_TURN_ENDS if "glm" in name else TURN_ENDS
        stops = backend.convert_tokens_to_ids([token for token in special if token in ends])
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))
        return Tokenizer(folder, configs[sft].model, learns_turn_end=sft)

    def load(name, row, sft=True):
        file.write_text(json.dumps(row))
        return load_splits(configs[sft], tokenizer_of(name, sft))[0]

    return load


def trained(text):
    return re.findall(r"\[\[(.*?)\]\]", text, re.DOTALL)


def words(value):
    return set(re.findall(r"[A-Z]{4,}", json.dumps(value)))


@pytest.mark.parametrize("name", NAMES)
def test_sft_trains_all_of_a_row_as_the_template_writes_it(load, name):
    refused = set()
    for kind, row in ROWS.items():
        try:
            rows = load(name, row)
        except UserError as error:
            assert re.search(r"rows.jsonl, row 1.*chat template", str(error)), kind
            refused.add(kind)
            continue
        text, example = rows.first_as_text()[0], rows[0]
        assert all(word in text for word in words(row)), (kind, text)
        replies = [turn for turn in row["messages"] if turn["role"] in ("assistant", "gpt")]
        assert all(word in "".join(trained(text)) for word in words(replies)), (kind, text)
        assert not any(word in "".join(trained(text)) for word in ("QUESTION", "SUNNY", "RULES")), (
            kind,
            text,
        )
        ends = [
            index + 1 for index, turn in enumerate(example.messages) if turn["role"] == "assistant"
        ]
        written = [
            rows.tokenizer.render(example.messages[:end], False, **example.extra_info)
            for end in ends
        ]
        for span in rows._spans(example):
            own = rows.tokenizer.backend.decode(span.token_ids[:-1])
            keeps_dropped_thinking = kind == "inline thinking" and "PONDER" not in written[-1]
            assert keeps_dropped_thinking or any(whole.startswith(own) for whole in written), (
                kind,
                own,
                written,
            )
            assert span.token_ids[-1] in rows.tokenizer.stop_ids, (kind, own)
    assert not refused & {"plain", "human", "inline thinking"}
    assert name != "deepseekv3" or "call" not in refused
    if name in ("qwen3", "qwen3_5_nothink", "glm4moe", "gptoss"):
        assert refused <= {"unknown role", "late system"}


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_reaches_the_model_and_an_opened_reply_is_continued(load, name):
    for kind in ("human", "developer", "unknown role", "call"):
        prompt = ROWS[kind]["messages"][:-1]
        try:
            text = load(name, verl_row("") | {"prompt": prompt}, sft=False).first_as_text()[0]
        except UserError as error:
            assert kind != "human"
            assert "rows.jsonl, row 1, column prompt: the chat template" in str(error)
        else:
            assert all(word in text for word in words(prompt)), (kind, text)
    for opening in ("It is ", "<think>\nLet me"):
        row = verl_row("") | {"prompt": [ASK, message("assistant", opening)]}
        text = load(name, row, sft=False).first_as_text()[0]
        assert "QUESTION" in text
        assert text.endswith(opening)
        assert not text.endswith(f"</think>\n\n<{opening[1:]}")


@pytest.mark.parametrize("name", ["smollm2", "phi3", "qwen2_5_vl"])
def test_a_template_without_tool_calls_or_reasoning_refuses_them(load, name):
    with pytest.raises(
        UserError, match=r"row 1, column messages: .* leaves out the tool call of message 2"
    ):
        load(name, ROWS["call"])
    with pytest.raises(
        UserError, match=r"leaves out the reasoning of message 2.*between <think> and </think>"
    ):
        load(name, ROWS["reasoning"])


def test_glm_ends_a_turn_with_the_token_that_opens_the_next(load):
    call, reply = "".join(trained(load("glm4moe", ROWS["call"]).first_as_text()[0])).split(
        "<|observation|>"
    )
    assert call.endswith("</tool_call>") and reply.endswith("RESULT<|user|>")


def test_gpt_oss_answers_in_its_final_channel_after_a_call(load):
    assert (
        trained(load("gptoss", ROWS["thinking call"]).first_as_text()[0])[-1]
        == "<|channel|>final<|message|>RESULT<|return|>"
    )


def test_a_turn_of_weight_zero_is_only_context(load):
    row = {"messages": [ASK, REPLY | {"weight": 0}, ASK, message("assistant", "SECOND", weight=1)]}
    text = load("qwen2_5", row).first_as_text()[0]
    assert "RESULT" in text and trained(text) == ["SECOND<|im_end|>"]
    with pytest.raises(UserError, match="weight must be 0"):
        load("qwen2_5", {"messages": [ASK, REPLY | {"weight": 0.5}]})


THINKS, UNTRAINED = {"reasoning_content": "PONDER"}, {"weight": 0}
LONG_ROWS = [
    [ASK, REPLY] * 6,
    [ASK, *[CALLING, OUTPUT] * 6, REPLY],
    # gpt-oss drops the first call's thinking only once a reply follows, two turns later.
    [
        ASK,
        CALLING | THINKS,
        OUTPUT,
        *[CALLING, OUTPUT] * 2,
        REPLY,
        ASK,
        CALLING | THINKS,
        OUTPUT,
        REPLY,
    ],
    [message("system", "RULES " * 60), *[ASK, REPLY, ASK, REPLY | UNTRAINED] * 5],
    [
        one
        for turn in range(7)
        for one in (
            message("user", f"QUESTION {turn}"),
            message("assistant", f"<think>\n{turn}\n</think>\n\n{turn}"),
        )
    ],
    [
        *[ASK, REPLY] * 3,
        *[ASK, CALLING | THINKS | UNTRAINED, OUTPUT, REPLY | THINKS] * 3,
        ASK,
        REPLY,
    ],
    [
        *[ASK, REPLY] * 3,
        ASK,
        message("assistant", "<think>\nPONDER\n</think>\n\nRESULT"),
        *[ASK, REPLY] * 2,
    ],
]


@pytest.mark.parametrize("name", NAMES)
def test_a_long_conversation_has_the_tokens_that_rendering_each_whole_context_gives(
    load, name, monkeypatch
):
    compared = 0
    for messages in LONG_ROWS:
        try:
            rows = load(name, {"messages": messages})
        except UserError as error:
            assert "chat template" in str(error)
            continue
        found, compared = rows._spans(rows[0]), compared + 1
        with monkeypatch.context() as patch:
            patch.setattr(turns, "FEW_TURNS", len(messages))
            assert found == rows._spans(rows[0])
    assert compared >= 2


@pytest.mark.parametrize(
    ("name", "pair", "fits"),
    [
        ("smollm2", [REPLY, ASK], True),
        ("qwen3", [CALLING | THINKS, OUTPUT], True),
        ("qwen3", [REPLY, ASK], True),
        ("qwen3", [REPLY | THINKS, ASK], True),
        ("qwen3", [REPLY, ASK], False),
    ],
)
def test_the_work_on_a_conversation_is_linear_in_its_turns(load, monkeypatch, name, pair, fits):
    render, rendered = Tokenizer.render, []

    def counting(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "render", counting)
    messages = [ASK, *pair * (60 if fits else 600), REPLY]
    with nullcontext() if fits else pytest.raises(UserError, match="exceed the 9999 tokens"):
        load(name, {"messages": messages}).batch([0])
    assert sum(rendered) < 30 * len(messages)
