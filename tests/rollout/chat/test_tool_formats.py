"""Tool calls in each model's own format, under the real chat templates that trl ships."""

import dataclasses
import functools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.schema import PolicyModelConfig
from rollout.chat.tool_calls import ToolCall, with_schema_types
from rollout.chat.tool_formats import tool_parsers
from rollout.tokenizer import Tokenizer
from tests.support.launches import ROLLOUT
from tests.support.peers import TEMPLATES, VERL, needs_peers
from tests.support.tool_episodes import TOOLS, check_a_call_and_its_answer, tool_findings
from tests.zoo.checkpoints import write_tokenizer_and_config
from tests.zoo.families import FAMILIES

LIKE = {
    r"qwen(2_5|3(_v2|_vl|_instruct.*|_thinking.*)?)": ("qwen3", "hermes"),
    r"qwen3_(5.*|6.*|8.*|coder.*)|nemotron.*": ("qwen3", "qwen3_coder"),
    r"glm.*": ("glm4_5", "glm"),
    r"gemma4.*": ("gemma4", "gemma4"),
    r"llama3_[12]": ("llama3", "llama3_json"),
    r"mistral_(medium|large).*": ("mistral3", "mistral"),
    r"deepseekv3_v[3-6]": ("r1_distill", "deepseek_v3"),
    r"deepseekv4.*": ("r1_distill", "deepseek_v4"),
}
CASES = [
    (file.stem, *like)
    for file in sorted(TEMPLATES.glob("*.jinja"))
    for pattern, like in LIKE.items()
    if re.fullmatch(pattern, file.stem) and "_training" not in file.stem
]


@pytest.fixture(scope="module")
def tokenizer_of(tmp_path_factory):
    @functools.cache
    def load(template, family="qwen3"):
        folder = tmp_path_factory.mktemp(template)
        write_tokenizer_and_config(dataclasses.replace(FAMILIES[family], template=template), folder)
        return Tokenizer(folder, PolicyModelConfig())

    return load


@pytest.mark.parametrize(("template", "family", "name"), CASES)
def test_a_call_and_its_answer_are_as_the_template_writes_them(
    tokenizer_of, template, family, name
):
    tokenizer = tokenizer_of(template, family)
    assert tool_findings(tokenizer)[-1].text == f"Calls are read as {name}."
    check_a_call_and_its_answer(tokenizer)


@needs_peers
def test_llamas_end_of_message_gets_no_end_of_turn_behind_it(tokenizer_of):
    tokenizer = tokenizer_of("llama3_1", "llama3")
    check_a_call_and_its_answer(
        tokenizer, stop=tokenizer.backend.convert_tokens_to_ids("<|eom_id|>")
    )


@needs_peers
@pytest.mark.parametrize(
    ("template", "overrides", "is_launch", "status", "text"),
    [
        ("lfm2_2_5", [], True, "fail", "No parser reads"),
        ("smollm2", [], False, "fail", "writes no tool calls"),
        ("smollm2", [], True, "warn", "read as hermes"),
        ("smollm2", [f"{ROLLOUT}.multi_turn.format=hermes"], False, "pass", "read as hermes"),
        (
            "qwen3_6",
            [f"{ROLLOUT}.multi_turn.format=hermes"],
            True,
            "warn",
            "writes calls as qwen3_coder",
        ),
        ("qwen3_6", [f"{ROLLOUT}.multi_turn.format=qwen3_xml"], True, "pass", "read as qwen3_xml"),
    ],
)
def test_the_doctor_says_how_calls_are_read(
    tokenizer_of, template, overrides, is_launch, status, text
):
    finding = tool_findings(tokenizer_of(template), *overrides, is_launch=is_launch)[-1]
    assert finding.status == status and text in finding.text


@needs_peers
def test_each_of_verls_parsers_is_known_by_its_name():
    names = re.findall(
        r'@ToolParser.register\("(.*)"\)',
        (VERL / "experimental/agent_loop/tool_parser.py").read_text(),
    )
    assert len(names) > 5 and {*names} <= tool_parsers().keys()


WRITTEN = [
    ("hermes", '<tool_call>{"name": "look_up", "arguments": {"count": "3"}}</tool_call>'),
    (
        "qwen3_coder",
        "<tool_call><function=look_up><parameter=count>3</parameter></function></tool_call>",
    ),
    (
        "seed",
        "<seed:tool_call>\n<function=look_up>\n<parameter=count>3</parameter>\n</function>\n"
        "</seed:tool_call>",
    ),
    ("glm", "<tool_call>look_up\n<arg_key>count</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"),
    ("minimax", '<invoke name="look_up">\n<parameter name="count">3</parameter>\n</invoke>'),
    (
        "kimi",
        "<|tool_call_begin|>functions.look_up:0<|tool_call_argument_begin|>"
        '{"count": 3}<|tool_call_end|>',
    ),
    ("mistral", '[TOOL_CALLS][{"name": "look_up", "arguments": {"count": 3}, "id": "a1b2c3d4e"}]'),
    ("mistral", '[TOOL_CALLS]look_up[CALL_ID]a1b2c3d4e[ARGS]{"count": 3}'),
    ("gemma4", "<|tool_call>call:look_up{count:3}<tool_call|>"),
]
RIGHT = ToolCall("look_up", {"count": 3})


def read(name, text):
    return with_schema_types(tool_parsers()[name](text), TOOLS)


@pytest.mark.parametrize(("name", "call"), WRITTEN)
def test_calls_in_thinking_are_ignored_and_a_broken_one_costs_no_other(name, call):
    assert read(name, f"Perhaps {call}</think>I will look.{call}{call}") == [RIGHT, RIGHT]
    broken, right = read(name, call[:-3] + call)
    assert broken.error and right == RIGHT
    assert read(name, "It is 3.") == []


def test_formats_without_tags():
    thinking = (
        "<|channel|>analysis<|message|>Send it to=functions.other now.<|end|><|start|>assistant"
    )
    call = '<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{"count": 3}'
    assert read("gpt-oss", thinking + call) == [RIGHT]
    assert read("gpt-oss", f"{thinking}<|channel|>final<|message|>3") == []
    text = '<|python_tag|>{"type": "function", "name": "look_up", "parameters": {"count": "3"}}'
    assert read("llama3_json", text) == [RIGHT]
    assert read("llama3_json", '{"answer": 3}') == []


@given(st.sampled_from(WRITTEN), st.data())
def test_no_damaged_call_raises(written, data):
    name, call = written
    start, end = sorted(data.draw(st.integers(0, len(call))) for _ in range(2))
    insert = data.draw(st.sampled_from(["", "null", "[]", "{}", '"', "\x01", "1e999", "[" * 2000]))
    for found in read(name, call[:start] + insert + call[end:]):
        assert found.error or (isinstance(found.name, str) and isinstance(found.arguments, dict))
