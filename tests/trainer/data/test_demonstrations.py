"""SFT's rows, from files to tokens and masks."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.errors import UserError
from rollout.tokenizer import Tokenizer
from tests.support.launches import job_of, write_parquet
from tests.support.models import CHAT_TEMPLATE, byte_tokenizer, write_chat_model
from trainer import doctor
from trainer.data.examples import Example
from trainer.data.splits import load_splits

U, A, E = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"
# In DeepSeek-R1's manner: the prompt opens the thinking, and no finished turn keeps it.
OPENS_THINKING = CHAT_TEMPLATE.replace(" if is_past else m.content", "").replace(
    "assistant\n{%", "assistant\n<think>\n{%"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def chat(*texts):
    return [
        {"role": ("user", "assistant")[turn % 2], "content": text}
        for turn, text in enumerate(texts)
    ]


def arguments_for(tmp_path, model, rows, *overrides):
    if isinstance(rows, list):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    file = tmp_path / "rows.jsonl" if isinstance(rows, list) else rows
    return ["--entry=sft", f"data.train_files={file}", f"model.path={model}", *overrides]


def examples_of(tmp_path, model, rows, *overrides, template=None):
    config = job_of(*arguments_for(tmp_path, model, rows, *overrides))
    config = config.with_values({"actor_rollout_ref.model.custom_chat_template": template})
    return load_splits(config, Tokenizer(model, config.model, learns_turn_end=True))[0]


@pytest.mark.parametrize(
    ("template", "texts", "expected"),
    [
        (None, ["a", "b", "c", "d"], f"{U}a{E}\n{A}[[b{E}]]\n{U}c{E}\n{A}[[d{E}]]"),
        (
            None,
            ["a", "<think>x</think>b", "c", "<think>y</think>d", "e"],
            f"{U}a{E}\n{A}[[<think>x</think>b{E}]]\n\n{U}a{E}\n{A}b{E}\n{U}c{E}\n"
            f"{A}[[<think>y</think>d{E}]]",
        ),
        (OPENS_THINKING, ["a", "<think>\nx</think>b"], f"{U}a{E}\n{A}[[<think>\nx</think>b{E}]]"),
        (OPENS_THINKING, ["a", "x</think>b"], f"{U}a{E}\n{A}<think>\n[[x</think>b{E}]]"),
        (OPENS_THINKING, ["a", "b"], f"{U}a{E}\n{A}[[b{E}]]"),
        (
            byte_tokenizer().chat_template,
            ["a", "b", "c", "d"],
            "<s>u:a\na:[[b</s>]]\n\n<s>u:a\na:b\nu:c\na:[[d</s>]]",
        ),
    ],
)
def test_each_turn_is_trained_in_the_context_it_would_be_written_in(
    tmp_path, model, template, texts, expected
):
    examples = examples_of(tmp_path, model, [{"messages": chat(*texts)}], template=template)
    assert examples.first_as_text()[0] == expected


@pytest.mark.parametrize("escape_special_tokens", [False, True])
def test_tools_and_calls_read_the_same_from_parquet_structs_and_json_text(
    tmp_path, model, escape_special_tokens
):
    def row(name, arguments):
        call = {
            "type": "function",
            "function": {
                "name": name,
                "arguments": json.dumps(arguments) if escape_special_tokens else arguments,
            },
        }
        messages = [*chat("q"), {"role": "assistant", "content": None, "tool_calls": [call]}]
        messages += [{"role": "tool", "content": "3"}, {"role": "assistant", "content": "Three"}]
        tools = [{"name": name, "parameters": dict.fromkeys(arguments, "int")}]
        return {
            "messages": messages,
            "tools": json.dumps(tools) if escape_special_tokens else tools,
        }

    file = write_parquet(tmp_path / "rows.parquet", [row("add", {"a": 1}), row("neg", {"b": 2})])
    text = examples_of(tmp_path, model, file).first_as_text()[0]
    system = text.split("\n")[1].removesuffix(E)
    call = text.split("tool_call>")[1].removesuffix("</")
    assert json.loads(system) == [{"name": "add", "parameters": {"a": "int"}}]
    assert json.loads(call) == {"name": "add", "arguments": {"a": 1}}
    assert text.endswith(
        f"{A}[[<tool_call>{call}</tool_call>{E}]]\n<|im_start|>tool\n3{E}\n{A}[[Three{E}]]"
    )


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        ({"question": "q", "answer": 7}, [], f"{U}q{E}\n{A}[[7{E}]]"),
        (
            {"extra_info": {"question": "q", "answer": "r"}},
            [
                "data={prompt_key:extra_info,response_key:extra_info,prompt_dict_keys:[question],response_dict_keys:[answer]}"
            ],
            f"{U}q{E}\n{A}[[r{E}]]",
        ),
        ({"question": chat("q"), "answer": chat("", "r")[1:]}, [], f"{U}q{E}\n{A}[[r{E}]]"),
        ({"question": "q", "answer": "r"}, ["data.apply_chat_template=false"], "<s>q[[r</s>]]"),
        (
            {"talk": chat("q", "r")},
            ["data.multiturn={enable:true,messages_key:talk}"],
            f"{U}q{E}\n{A}[[r{E}]]",
        ),
        (
            {"question": "q", "answer": "long"},
            ["data.max_length=6", "data.truncation=left"],
            f"\n[[long{E}]]",
        ),
        (
            {"question": "q", "answer": "long"},
            ["data.max_length=22", "data.truncation=right"],
            f"{U}q{E}\n{A}[[lo]]",
        ),
    ],
)
def test_the_columns_of_both_trainers(tmp_path, model, row, overrides, expected):
    assert examples_of(tmp_path, model, [row], *overrides).first_as_text()[0] == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": chat("q")}, "row 2, column messages: there is no assistant turn, only user"),
        ({"messages": chat("q", "r")[::-1]}, "starts with an assistant turn"),
        ({"question": "q", "answer": " "}, "column answer: the response is empty"),
        ({"question": "q", "answer": float("nan")}, "column answer: the response is empty"),
        ({"question": "q", "answers": "r"}, "Did you mean answers.*data.response_key"),
        ({"question": "q", "answer": {"text": "r"}}, "Name one of text in data.response_dict_keys"),
        (
            {"question": "q", "answer": "r" * 99},
            r"row 2: 1 train example.*exceed the 64 tokens of data.max_length",
        ),
        ({"messages": chat("q", "r"), "tools": "[{"}, "column tools: .*not valid JSON"),
    ],
)
def test_the_doctor_names_a_bad_row(tmp_path, model, row, cause):
    with pytest.raises(UserError, match=cause):
        doctor.main(
            [
                "--only=data",
                *arguments_for(
                    tmp_path, model, [{"messages": chat("q", "r")}, row], "data.max_length=64"
                ),
            ]
        )


def test_a_batch_holds_each_reply_once_and_a_shared_start_once(tmp_path, model):
    examples = examples_of(
        tmp_path, model, [{"messages": chat("q", "r")}], "data.system_prompt=Be brief."
    )
    text = st.text("ab é\n", min_size=1, max_size=5).map(lambda text: f"x{text}x")
    turn = st.tuples(text, st.one_of(text, text.map("<think>t</think>{}".format)))

    @given(st.lists(st.lists(turn, min_size=1, max_size=3), min_size=1, max_size=4))
    def check(chats):
        rows = [
            Example("", chat(*(text for pair in turns for text in pair)), "", None, {})
            for turns in chats
        ]
        examples.store, examples._rows = rows, range(len(rows))
        batch, decode = examples.batch(list(range(len(rows)))), examples.tokenizer.backend.decode
        assert decode(batch.token_ids[batch.mask]) == "".join(
            reply + E for turns in chats for _, reply in turns
        )
        assert all("Be brief." in decode(prompt.token_ids) for prompt in batch.prompts.values())
        assert len(batch.prompts) <= 1 + sum(len(turns) > 1 for turns in chats)

    check()


@pytest.mark.parametrize("form", ["json", "text", "parquet"])
def test_a_null_argument_is_kept(tmp_path, model, form):
    arguments = '{"a": 1, "b": null}'
    function = {"name": "f", "arguments": arguments if form == "text" else json.loads(arguments)}
    rows = [
        {
            "messages": [
                *chat("q"),
                {"role": "assistant", "content": "", "tool_calls": [{"function": function}]},
            ]
        }
    ]
    rows = write_parquet(tmp_path / "rows.parquet", rows) if form == "parquet" else rows
    assert arguments in examples_of(tmp_path, model, rows).first_as_text()[0]
