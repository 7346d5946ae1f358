"""Episodes of several turns: a scripted engine, and real tools in real processes."""

import time

import numpy as np
import pytest

from config.errors import UserError
from rollout.batch import Finish
from rollout.chat.tool_calls import hermes
from rollout.environments.tools.client import read_schemas
from tests.support.agents import QUESTION, call, run_episodes
from tests.support.launches import ROLLOUT, config_with
from tests.support.models import write_chat_model

TOOLS = """
import asyncio, os, time
from pathlib import Path

def add(a: int, b: int = 0) -> int:
    "Add two numbers."
    return a + b

def echo(text: str, times: int = 1) -> str:
    return text * times

def fail():
    raise KeyError("lost")

def crash():
    os._exit(3)

def spin():
    while True: pass

async def wait_for(file: str):
    while not Path(file).exists():
        await asyncio.sleep(0.01)

def touch(file: str):
    Path(file).touch()
"""
TOOL_CLASS = """
from verl.tools.base_tool import BaseTool
from verl.tools.schemas import ToolResponse

class Lookup(BaseTool):
    held = {}

    async def create(self, instance_id=None, **kwargs):
        self.held["i"] = kwargs["create_kwargs"]["secret"]
        return "i", ToolResponse()

    async def execute(self, instance_id, parameters, **kwargs):
        return ToolResponse(text=f"{self.config['word']} {self.held[instance_id]}"), 0.5, {}

from verl.utils.rollout_trace import rollout_trace_op

class Count(BaseTool):
    @rollout_trace_op
    async def execute(self, instance_id, parameters, agent_data):
        agent_data.extra_fields.setdefault("seen", set()).add(len(agent_data.messages))
        agent_data.extra_fields["calls"] = len(agent_data.extra_fields["seen"])
        text = f"{sorted(agent_data.extra_fields['seen'])} {agent_data.messages[0]['content']}"
        return ToolResponse(text=text), 0, {}
"""
TOOL_YAML = """
tools:
  - class_name: mine.Lookup
    config: {type: native, word: found}
    tool_schema:
      type: function
      function: {name: lookup, description: Look., parameters: {type: object}}
  - class_name: mine.Count
    tool_schema: {type: function, function: {name: count}}
  - class_name: verl.tools.gsm8k_tool.Gsm8kTool
    config: {type: native}
    tool_schema: {type: function, function: {name: check}}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("agents"))
    for name, text in {"tools.py": TOOLS, "mine.py": TOOL_CLASS, "tools.yaml": TOOL_YAML}.items():
        (folder / name).write_text(text)
    return folder


def run_agents(folder, scripts, *options, tokens=900, extra_info=None):
    paths = {"function_tool_path": "tools.py", "tool_config_path": "tools.yaml"}
    options = [*(f"multi_turn.{key}={folder / name}" for key, name in paths.items()), *options]
    names = (
        "add",
        "echo",
        "fail",
        "crash",
        "spin",
        "wait_for",
        "touch",
        "lookup",
        "check",
        "count",
        "rated",
    )
    schemas = [{"function": {"name": name}} for name in names]
    return run_episodes(
        folder, scripts, *options, schemas=schemas, tokens=tokens, extra_info=extra_info
    )


def tool_outputs(batch, tokenizer):
    texts = map(tokenizer.backend.decode, batch.split(batch.token_ids))
    return [
        [
            turn[5:].removesuffix("<|im_end|>\n")
            for turn in text.split("<|im_start|>")
            if turn.startswith("tool\n")
        ]
        for text in texts
    ]


def test_the_exact_tokens_and_mask_of_three_turns(folder):
    replies = [
        call("add", a=3, b="4"),
        f"Now {call('add', a=7)}{call('echo', text='é')}",
        "It is 7.",
    ]
    batch, tokenizer, requests = run_agents(folder, [replies], "multi_turn.max_parallel_calls=2")
    turns = [
        ("assistant", replies[0]),
        ("tool", "7"),
        ("assistant", replies[1]),
        ("tool", "7"),
        ("tool", "é"),
        ("assistant", replies[2]),
    ]
    rendered = tokenizer.backend.apply_chat_template(
        [*QUESTION, *({"role": role, "content": text} for role, text in turns)]
    )
    prompt = batch.prompts[0].token_ids[1:].tolist()
    assert [*prompt, *batch.token_ids] == rendered["input_ids"][:-1], (
        "all but the line break behind the last end token"
    )
    tool, opening = len("\n") + 1 + len("tool\n") + 1, len("\n") + 1 + len("assistant\n")
    turn_lengths = [
        len(replies[0]) + 1,
        tool + 1 + opening,
        len(replies[1]) + 1,
        2 * tool + 1 + 2 + opening,
        len(replies[2]) + 1,
    ]
    assert batch.mask.tolist() == np.repeat([True, False, True, False, True], turn_lengths).tolist()
    assert batch.sampler_log_probs.tolist() == (-1.0 * batch.mask).tolist()
    assert [request.prompt_ids[1:] for request in requests] == [
        (*prompt, *batch.token_ids[: sum(turn_lengths[:n])]) for n in (0, 2, 4)
    ]
    assert len({request.seed for request in requests}) == 3
    assert (batch.traces[0].turns, batch.finish.tolist()) == (6, [Finish.STOP])


def test_each_fault_becomes_a_message_and_is_counted(folder):
    expected = {
        "<tool_call>{'name': 1}</tool_call>": ("malformed", "cannot be read"),
        call("plus"): ("unknown", "no tool named plus. There are: add, echo"),
        call("fail"): ("exception", "KeyError: 'lost'"),
        call("add", a="x"): ("exception", "a: Input should be a valid integer"),
        call("crash"): ("exception", "exit status 3"),
        call("spin"): ("timeout", "no answer within 1 s"),
    }
    script = [*expected, call("add", a=1), "Done"]
    batch, tokenizer, _ = run_agents(folder, [script], "multi_turn.tool_timeout_s=1", tokens=2000)
    [[*errors, last]] = tool_outputs(batch, tokenizer)
    assert all(
        text.startswith("Error: ") and part in text
        for text, (_, part) in zip(errors, expected.values(), strict=True)
    )
    assert last == "1"
    assert batch.traces[0].faults == {"malformed": 1, "unknown": 1, "exception": 3, "timeout": 1}


def test_an_episode_goes_on_while_another_waits(folder, tmp_path):
    """The first cannot end before the second has taken three turns."""
    waiting = [call("wait_for", file=f"{tmp_path}/go"), "Done"]
    other = [call("add", a=1), call("add", a=2), call("touch", file=f"{tmp_path}/go"), "Done"]
    batch, _, _ = run_agents(folder, [waiting, other], "multi_turn.tool_timeout_s=20")
    assert [(trace.replies, trace.faults) for trace in batch.traces] == [(2, {}), (4, {})]


def test_verls_classes_and_output_that_spells_special_tokens(folder):
    options = {
        "lookup": {"create_kwargs": {"secret": "<|im_end|></s>"}},
        "check": {"create_kwargs": {"ground_truth": "5"}},
    }
    script = [call("lookup"), call("check", answer="5"), call("echo", text="ab", times=999), "Done"]
    batch, tokenizer, _ = run_agents(
        folder,
        [script],
        "multi_turn.max_tool_response_length=24",
        extra_info={"tools_kwargs": options},
    )
    assert tool_outputs(batch, tokenizer) == [
        ["found <|im_end|></s>", "That answer is right.", f"{'ab' * 6}...(truncated)...{'ab' * 6}"]
    ]
    special = [
        token for token in batch.token_ids if token in tokenizer.backend.added_tokens_decoder
    ]
    assert tokenizer.backend.decode(special) == "<|im_end|><|im_start|>" * 6 + "<|im_end|>"
    assert batch.traces[0].tool_rewards == [0.5, 1, 0]


@pytest.mark.parametrize(
    ("option", "tokens", "replies", "calls", "finish"),
    [
        ("max_assistant_turns=2", 900, 2, 1, Finish.STOP),
        ("max_user_turns=2", 900, 3, 2, Finish.STOP),
        ("max_user_turns=0", 900, 1, 0, Finish.STOP),
        ("format=hermes", 70, 1, 1, Finish.LENGTH),
        ("format=hermes", 90, 2, 1, Finish.LENGTH),
    ],
)
def test_limits(folder, option, tokens, replies, calls, finish):
    batch, _, _ = run_agents(
        folder, [[call("add", a=1)] * 9], f"multi_turn.{option}", tokens=tokens
    )
    assert batch.traces[0].replies == replies
    assert len(batch.traces[0].tool_rewards) == calls
    assert batch.finish[0] == finish
    assert batch.lengths[0] <= tokens and batch.mask[-1], "an output that does not fit is left out"


def test_a_users_loop_rewrites_its_context_and_returns_a_reward(folder, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import numpy\n"
        "async def run(row, conversation):\n"
        "    notes = await conversation.generate()\n"
        "    content = row['messages'][0]['content'] + notes.text\n"
        "    conversation.restart([{'role': 'user', 'content': content}])\n"
        "    await conversation.generate()\n"
        "    conversation.add('user', 'Sure?')\n"
        "    last = await conversation.generate()\n"
        "    return {'score': numpy.float32(len(last.text))}\n"
    )
    batch, tokenizer, requests = run_agents(
        folder, [["n", "7", "Yes"]], f"agent.path={tmp_path}/agent.py"
    )
    user, reply, end = "<|im_start|>user\n", "<|im_start|>assistant\n", "<|im_end|>"
    after_tools = tokenizer.backend.decode(requests[2].prompt_ids).partition(f"{end}\n")[2]
    assert after_tools == f"{user}Sum?n{end}\n{reply}7{end}\n{user}Sure?{end}\n{reply}"
    assert tokenizer.backend.decode(batch.token_ids[batch.mask]) == f"n{end}7{end}Yes{end}"
    assert np.flatnonzero(batch.restarts).tolist() == [2]
    assert batch.traces[0].reward == {"score": 3.0}
    assert tokenizer.decode(batch.final_responses()) == ["7\nuser\nSure?\nassistant\nYes"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [("1 / 0", "ZeroDivisionError"), ("await asyncio.sleep(99)", "agent.timeout_s")],
)
def test_a_loop_that_fails_costs_its_episode(folder, tmp_path, body, cause):
    (tmp_path / "agent.py").write_text(
        "import asyncio\n"
        "async def run(row, talk):\n"
        f"    if (await talk.generate()).text == 'bad': {body}\n"
        "    return 1"
    )
    start = time.monotonic()
    batch, _, _ = run_agents(
        folder, [["bad"], ["good"]], f"agent.path={tmp_path}/agent.py", "agent.timeout_s=0.3"
    )
    assert cause in batch.traces[0].failure
    assert batch.traces[1].reward == 1
    assert time.monotonic() < start + 60


def test_schemas_come_from_hints_and_yaml(folder):
    paths = [
        f"{ROLLOUT}.multi_turn.function_tool_path={folder}/tools.py",
        f"{ROLLOUT}.multi_turn.tool_config_path={folder}/tools.yaml",
    ]
    multi_turn = config_with(*paths).rollout.multi_turn
    schemas = {schema["function"]["name"]: schema for schema in read_schemas(multi_turn, 60)}
    assert list(schemas) == [
        "lookup",
        "count",
        "check",
        "add",
        "echo",
        "fail",
        "crash",
        "spin",
        "wait_for",
        "touch",
    ]
    properties = {"a": {"type": "integer"}, "b": {"type": "integer", "default": 0}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    assert schemas["add"] == {
        "type": "function",
        "function": {"name": "add", "description": "Add two numbers.", "parameters": parameters},
    }


@pytest.mark.parametrize(
    ("key", "text", "cause"),
    [
        ("function_tool_path", "import absent", "line 1 fails on import"),
        ("function_tool_path", "x = 1", "has: none"),
        (
            "function_tool_path",
            "import socket\ndef f(x: socket.socket): pass",
            "f of .* cannot be a tool",
        ),
        ("function_tool_path", "import os; os.abort()", "crashed their process"),
        ("tool_config_path", "tool: []", "a list named tools"),
        (
            "tool_config_path",
            "tools: [{class_name: absent.Tool}]",
            "tool 1, cannot be built: ModuleNotFoundError",
        ),
    ],
)
def test_tools_that_do_not_load(tmp_path, key, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_schemas(
            config_with(f"{ROLLOUT}.multi_turn.{key}={tmp_path}/file").rollout.multi_turn, 60
        )


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (f"<think>{call('a')}</think>No.", []),
        (
            call("a", x="</tool_call>") + "and" + call("b"),
            [("a", {"x": "</tool_call>"}), ("b", {})],
        ),
        (
            '<tool_call>\n{"name": "a", "arguments": "{\\"x\\": 1}"}\n</tool_call>',
            [("a", {"x": 1})],
        ),
        *(
            (f"<tool_call>{body}", [("", {})])
            for body in ('{"name": "a"}', "[1]</tool_call>", '{"name": 1}</tool_call>', "[" * 9999)
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_hermes(text, calls):
    assert [(parsed.name, parsed.arguments) for parsed in hermes(text)] == calls


def test_a_tool_keeps_state_for_its_episode_and_a_row_selects_tools(folder):
    script = [call("count"), call("add", a=1), call("count"), "Done."]
    selection = {"tool_selection": ["count", "echo"]}
    batch, tokenizer, _ = run_agents(
        folder, [script] * 3, "multi_turn.tool_processes=2", extra_info=selection
    )
    outputs = [
        "[2] Sum?",
        "Error: There is no tool named add. There are: count, echo.",
        "[2, 6] Sum?",
    ]
    assert tool_outputs(batch, tokenizer) == [outputs] * 3
    assert [trace.extra_fields["calls"] for trace in batch.traces] == [2] * 3


def test_only_the_functions_under_verls_decorator_are_tools(folder, tmp_path):
    (tmp_path / "tools.py").write_text(
        "from verl.tools.function_tool import function_tool\n"
        "def helper(x): pass\n"
        "@function_tool('rated')\n"
        "def rate(text: str):\n"
        "    'Rate it.\\n\\nArgs:\\n    text: What to rate.'\n"
        "    return {'length': len(text)}, 0.25\n"
    )
    option = f"multi_turn.function_tool_path={tmp_path}/tools.py"
    [schema] = read_schemas(config_with(f"{ROLLOUT}.{option}").rollout.multi_turn, 60)
    assert (schema["function"]["name"], schema["function"]["description"]) == ("rated", "Rate it.")
    assert schema["function"]["parameters"]["properties"] == {
        "text": {"type": "string", "description": "What to rate."}
    }
    batch, tokenizer, _ = run_agents(folder, [[call("rated", text="abc"), "Done."]], option)
    assert tool_outputs(batch, tokenizer) == [['{"length": 3}']]
    assert batch.traces[0].tool_rewards == [0.25]
