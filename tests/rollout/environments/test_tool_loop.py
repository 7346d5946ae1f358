"""What the model is told of its calls: limits, secrets, and failures that are not its own."""

import json
import re
import socket

import pytest

from tests.rollout.environments.test_agents import tool_outputs
from tests.support.agents import call, run_episodes
from tests.support.models import write_chat_model

TOOLS = """
import os, socket, time
from pathlib import Path
import tandem

def note(file: str, text: str, wait_s: float = 0):
    time.sleep(wait_s)
    Path(file).write_text(text)

def read(file: str):
    return Path(file).read_text()

def variables():
    lines = Path("/proc/self/environ").read_text().split("\\0")
    return [line for line in lines if line.startswith("MY_")]

def judge():
    return os.environ["MY_JUDGE_KEY"]

def _connect():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        socket.create_connection(closed.getsockname())

def search(query: str): _connect()
def fetch(address: str): _connect()
def python(code: str): exec(code)
def probe(number: int): socket.create_connection(("127.0.0.1", number))
def aim(at: str): CHOSEN.append(int(at))
def fire(): probe(CHOSEN[-1])
CHOSEN = []

class _Status(Exception):
    def __init__(self, status): self.status = status

def look(item: str):
    time.sleep(0.1)
    if item.isdigit(): raise _Status(int(item))

def down(): raise tandem.InfrastructureError("closed")

def refuse():
    try: _connect()
    except OSError: raise tandem.PolicyError("not there")

CALLS = []
def flaky():
    CALLS.append(1)
    if len(CALLS) == 1: raise tandem.InfrastructureError
    return "back"

def crash(after: str):
    while not Path(after).exists(): time.sleep(0.01)
    os._exit(3)

def innocent(file: str):
    if not Path(file).exists():
        Path(file).touch()
        time.sleep(60)
    return "fine"
"""
NAMES = [*re.findall(r"(?m)^def ([a-z]+)", TOOLS), "configured"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_chat_model(tmp_path_factory.mktemp("tool_loop"))
    (folder / "tools.py").write_text(TOOLS)
    return folder


def run(folder, scripts, *options, tokens=9000):
    options = f"multi_turn.function_tool_path={folder}/tools.py", "reward.max_retries=0", *options
    schemas = [{"function": {"name": name}} for name in NAMES]
    batch, tokenizer, _ = run_episodes(folder, scripts, *options, schemas=schemas, tokens=tokens)
    return tool_outputs(batch, tokenizer), batch.traces


def test_by_default_every_call_runs_in_order_and_a_page_of_output_is_whole(folder, tmp_path):
    page, long = str(tmp_path / "page"), tmp_path / "long"
    long.write_text("x" * 9500)
    three = call("note", file=page, text="a" * 2500, wait_s=0.3) + call("read", file=page) * 2
    outputs, traces = run(folder, [[three, "."], [call("read", file=str(long))]], tokens=9400)
    assert outputs == [["null", "a" * 2500, "a" * 2500], []]
    assert (traces[0].notes, +traces[0].counts) == ([], {})
    assert +traces[1].counts == {"tool_calls/overflowed": 1} and "did not fit" in traces[1].notes[0]


@pytest.mark.parametrize(
    ("side", "kept"), [("left", "...(truncated)...6789"), ("right", "0123...(truncated)...")]
)
def test_what_a_limit_takes_is_answered_counted_and_warned_of(folder, tmp_path, side, kept):
    """verl's tool_agent_loop.py keeps the end for `left`."""
    (tmp_path / "digits").write_text("0123456789")
    cutting = f"max_tool_response_length:4,tool_response_truncate_side:{side}"
    limits = f"multi_turn={{max_parallel_calls:1,{cutting}}}"
    [outputs], [trace] = run(folder, [[call("read", file=f"{tmp_path}/digits") * 3, "."]], limits)
    assert outputs == [kept, *["Error: This call was not run. A reply may have at most 1."] * 2]
    assert +trace.counts == {"tool_calls/dropped": 2, "tool_calls/truncated": 1}
    assert len(trace.notes) == 2


def test_an_outage_ends_the_episode_and_what_the_model_can_cause_is_a_message(folder, monkeypatch):
    monkeypatch.setattr("rollout.environments.tools.client.RETRY_DELAYS_S", (0.0,))
    own = (
        call("fetch", address="a")
        + call("python", code="raise ConnectionRefusedError")
        + call("refuse")
    )
    scripts = [[call("down")], [call("search", query="tea")], [own + call("flaky"), "."]]
    outputs, (stated, recognised, trained) = run(folder, scripts)
    assert (stated.is_outage, recognised.is_outage, trained.failure) == (True, True, None)
    assert "InfrastructureError: closed" in stated.failure and outputs[:2] == [[], []]
    kinds = [output.split(": ")[1] for output in outputs[2][:3]]
    assert kinds == ["ConnectionRefusedError", "ConnectionRefusedError", "PolicyError"]
    assert outputs[2][3] == "back"
    assert "raise tandem.InfrastructureError" in trained.notes[0]


def test_a_model_cannot_make_a_tool_look_out_of_service(folder, monkeypatch):
    monkeypatch.setattr("rollout.environments.tools.client.RETRY_DELAYS_S", (0.5,))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        own = [
            call("probe", number=port),
            call("aim", at=str(port)) + call("fire"),
            call("python", code="raise tandem.InfrastructureError"),
            call("look", item="401"),
        ]
        others = [call("look", item="429"), call("look", item="tea") * 30]
        _, (*trained, overloaded, _) = run(folder, [[script, "."] for script in own + others])
    assert [(trace.failure, trace.faults) for trace in trained] == [(None, {"exception": 1})] * 4
    assert overloaded.is_outage


def test_a_crash_is_blamed_only_on_the_call_that_has_caused_it(folder, tmp_path):
    scripts = [
        [call("crash", after=f"{tmp_path}/on"), "."],
        [call("innocent", file=f"{tmp_path}/on"), "."],
    ]
    outputs, traces = run(folder, scripts)
    assert outputs == [["Error: The tool's process ended with exit status 3."], ["fine"]]
    found = [(trace.failure, trace.faults) for trace in traces]
    assert found == [(None, {"exception": 1}), (None, {})]


def test_tools_have_only_the_secrets_that_are_named_and_the_model_sees_none(
    folder, tmp_path, monkeypatch
):
    for name in ("JUDGE", "SEARCH", "YAML"):
        monkeypatch.setenv(f"MY_{name}_KEY", f"{name.lower()}-s3cret")
    session = "eyJ" + "a" * 30
    (tmp_path / "dotenv").write_text(f"judge-s3cret {session} https://a.b/?key=1")
    (tmp_path / "own.py").write_text(
        "from verl.tools.base_tool import BaseTool\n"
        "class Configured(BaseTool):\n"
        "    async def execute(self, *_, **__):\n"
        "        return self.config['url'] + self.config['key'][::-1], 0, {}\n"
    )
    (tmp_path / "tools.yaml").write_text(
        "host: example\n"
        "tools:\n"
        "- class_name: own.Configured\n"
        "  tool_schema: {function: {name: configured}}\n"
        "  config: {url: '${host}/', key: '${oc.env:MY_YAML_KEY}'}\n"
    )
    calls = (
        call("variables")
        + call("read", file=f"{tmp_path}/dotenv")
        + call("configured")
        + call("judge")
    )
    options = "agent.pass_env=[MY_SEARCH_KEY]", f"multi_turn.tool_config_path={tmp_path}/tools.yaml"
    [outputs], [trace] = run(folder, [[calls, "."]], *options)
    assert outputs == [
        json.dumps(["MY_SEARCH_KEY=<hidden>"]),
        f"<hidden> {session} https://a.b/?key=1",
        "example/terc3s-lmay",
        "Error: KeyError: 'MY_JUDGE_KEY'",
    ]
    assert "agent.pass_env=[MY_SEARCH_KEY,MY_JUDGE_KEY]" in trace.notes[0]
