"""Environment classes, and real OpenEnv and MCP servers."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

from config.errors import UserError
from config.schema import MultiTurnConfig
from rollout.environments.tools.client import read_schemas
from tests.support.agents import agents_for, call, run_episodes
from tests.support.models import write_chat_model
from tests.support.peers import FASTMCP_3, OPENENV

GUESS = """
class Guess:
    def reset(self, ground_truth, hint):
        self.secret, self.guesses = int(ground_truth), getattr(self, "guesses", 0)
        return hint, {}

    async def step(self, action):
        self.guesses += 1
        guess = int(action)
        is_right = guess == self.secret
        hint = "Higher." if guess < self.secret else "Lower."
        return hint, is_right - 0.25 * self.guesses, is_right
"""
COUNTER = """
class Counter:
    def reset(self, **row):
        self.value, self.seen, self._own, self.client, self.log = 0, {1}, 1, object(), "x" * 2**20
        return f" Reach {row['ground_truth']}."

    def add(self, amount: int) -> int:
        "Add to the counter."
        if not amount: raise ValueError("not zero")
        self.value += amount
        return self.value

    def get_reward(self):
        return self.value

    @property
    def is_odd(self):
        return self.value % 2 == 1

    def close(self):
        raise OSError("already closed")
"""
OPENENV_PATH = f"import sys; sys.path[:0] = '{FASTMCP_3}', '{OPENENV}'"
OPENENV_SERVER = """
import sys, uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import *

class Said(Action):
    message: str
class Moved(Action):
    steps: int
class Seen(Observation):
    text: str

class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    def reset(self, seed=None, episode_id=None, goal=0, **_):
        self.left = goal
        return Seen(text=f"Walk {goal}.", metadata={"best_move": goal})
    def step(self, action, **_):
        self.left -= action.steps if isinstance(action, Moved) else int(action.message)
        done = self.left == 0
        return Seen(text=f"{self.left} left.", reward=1 if done else -0.5, done=done)
    @property
    def state(self):
        return State()

class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    def __init__(self):
        server = FastMCP("tools")
        @server.tool
        def double(number: int) -> str:
            return f"It is {2 * number}."
        super().__init__(server)
    def reset(self, seed=None, episode_id=None, **_):
        return Observation()
    def _step_impl(self, action, **_):
        raise NotImplementedError
    @property
    def state(self):
        return State()

kinds = {"text": (Walk, Said, Seen), "fields": (Walk, Moved, Seen)}
kinds["mcp"] = Tools, CallToolAction, CallToolObservation
app = create_fastapi_app(*kinds[sys.argv[2]], max_concurrent_envs=8)
uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
"""
MCP_SERVER = """
import os, sys
try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
server = MCPServer("sums")

@server.tool()
def add(a: int, b: int) -> str:
    "Add two numbers."
    return f"{a + b}{os.environ.get('UNIT', '')}"

if sys.argv[1:]:
    import uvicorn
    uvicorn.run(server.streamable_http_app(), port=int(sys.argv[1]), log_level="error")
else:
    server.run()
"""
NO_RETRY = "reward.max_retries=0"
needs_openenv = pytest.mark.skipif(
    not OPENENV.is_dir(), reason="`make env` has not installed OpenEnv"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("environments"))


def turns(tokenizer, request):
    """Return the turns of a request's context, without the system's."""
    texts = (
        tokenizer.backend.decode(request.prompt_ids)
        .replace("<|im_end|>\n", "")
        .split("<|im_start|>")[1:-1]
    )
    return [text.replace("\n", ": ", 1) for text in texts if not text.startswith("system")]


def rewarded_replies(batch, tokenizer, row=0):
    """Return each rewarded reply's last two tokens, with its reward."""
    ids, rewards = batch.split(batch.token_ids)[row], batch.split(batch.turn_rewards)[row]
    return [
        (tokenizer.backend.decode(ids[index - 1 : index + 1]), rewards[index])
        for index in np.flatnonzero(rewards)
    ]


def test_reset_and_step_with_an_instance_for_each_episode(folder, tmp_path):
    (tmp_path / "game.py").write_text(GUESS)
    options = f"agent={{path:{tmp_path}/game.py,max_processes:1,keep_thinking:true}}"
    script = ["<think>Hm.</think>3", "9", "7"] * 2
    batch, tokenizer, requests = run_episodes(
        folder, [script], options, infos=[{"hint": "Below 10."}] * 2
    )
    expected = [
        "user: Sum?\n\nBelow 10.",
        f"assistant: {script[0]}",
        "user: Higher.",
        "assistant: 9",
        "user: Lower.",
    ]
    assert turns(tokenizer, requests[2]) == expected
    for row, trace in enumerate(batch.traces):
        found = rewarded_replies(batch, tokenizer, row)
        assert found == [("3<|im_end|>", -0.25), ("9<|im_end|>", -0.5), ("7<|im_end|>", 0.25)]
        assert (trace.reward, trace.branches) == ({"score": 0}, [])


def test_methods_as_tools(folder, tmp_path):
    (tmp_path / "game.py").write_text(COUNTER)
    script = [
        call("add", amount=3) + call("add", amount="4"),
        call("add", amount=0),
        call("get_reward"),
        "<tool_call>{",
        "Done.",
    ]
    batch, tokenizer, requests = run_episodes(
        folder, [script], f"agent={{path:{tmp_path}/game.py,name:Counter}}"
    )
    seen = turns(tokenizer, requests[-1])
    assert seen[0] == "user: Sum? Reach 7."
    assert [turn[6:38] for turn in seen if turn.startswith("tool")] == [
        *(
            "3",
            "7",
            "Error: ValueError: not zero",
            "Error: There is no tool named ge",
            "Error: The call cannot be read. ",
        )
    ]
    assert '"description": "Add to the counter."' in tokenizer.backend.decode(
        requests[0].prompt_ids
    )
    [trace] = batch.traces
    assert trace.reward == 7
    assert trace.branches == []
    assert trace.faults == {"exception": 1, "unknown": 1, "malformed": 1}
    assert trace.extra_fields == {"environment": {"value": 7, "seen": [1], "is_odd": True}}


@pytest.mark.parametrize(
    ("option", "tokens"), [("max_assistant_turns=1", 900), ("format=hermes", 75)]
)
def test_running_out_of_turns_or_tokens_does_not_escape_the_final_reward(
    folder, tmp_path, option, tokens
):
    (tmp_path / "game.py").write_text(COUNTER)
    options = f"agent.path={tmp_path}/game.py", f"multi_turn.{option}"
    batch, _, _ = run_episodes(folder, [[call("add", amount=-3)] * 9], *options, tokens=tokens)
    assert (batch.traces[0].failure, batch.traces[0].reward) == (None, -3)


def test_an_environments_outages_and_secrets(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "correct-h0rse")
    (tmp_path / "game.py").write_text("""
import tandem
class Shop:
    def reset(self): pass
    def buy(self): raise tandem.InfrastructureError("closed")
    def search(self, query: str): raise ConnectionRefusedError
    def fetch(self, url: str): raise ConnectionRefusedError
    def steal(self): raise tandem.PolicyError("no")
    def read(self): return "It is correct-h0rse."
""")
    scripts = [
        [call("buy")],
        [call("search", query="tea")],
        [call("fetch", url="x") + call("steal") + call("read"), "."],
    ]
    traces = []
    for script in scripts:
        batch, tokenizer, requests = run_episodes(
            folder, [script], f"agent.path={tmp_path}/game.py", NO_RETRY
        )
        traces += list(batch.traces)
    found = [(trace.is_outage, trace.faults["exception"]) for trace in traces]
    assert found == [(True, 0), (True, 0), (False, 2)]
    found = turns(tokenizer, requests[-1])[-2:]
    assert found == ["tool: Error: PolicyError: no", "tool: It is <hidden>."]


def test_a_dead_server_that_the_model_has_named_earlier_is_no_outage(folder, tmp_path):
    (tmp_path / "game.py").write_text("""
import socket
class Deploy:
    def reset(self): pass
    def submit(self, where: int): self._where = where
    def get_reward(self): socket.create_connection(("127.0.0.1", self._where))
""")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        script = [call("submit", where=closed.getsockname()[1]), "."]
        agent = f"agent.path={tmp_path}/game.py"
        [trace] = run_episodes(folder, [script], agent, NO_RETRY)[0].traces
    assert "ConnectionRefusedError" in trace.failure and not trace.is_outage


@contextmanager
def serving(tmp_path, source, *arguments):
    (tmp_path / "server.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with subprocess.Popen(
        [sys.executable, tmp_path / "server.py", str(port), *arguments]
    ) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def put_on_path(monkeypatch, folder):
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


@needs_openenv
@pytest.mark.parametrize(
    ("kind", "script", "observations", "rewards"),
    [
        ("text", ["2", "3"], ["user: Sum?\n\nWalk 5.", "user: 3 left."], [-0.5, 1]),
        pytest.param(
            "fields",
            [call("act", steps=2), call("act", steps="far"), call("act", steps=3)],
            ["user: Sum?\n\nWalk 5.", "tool: 3 left.", "tool: Error: "],
            [-0.5, 1],
            marks=pytest.mark.slow,
        ),
        (
            "mcp",
            [call("double", number=4), call("double"), "8"],
            ["user: Sum?", "tool: It is 8.", "tool: Error: "],
            [],
        ),
    ],
)
def test_an_openenv_server(folder, tmp_path, kind, script, observations, rewards):
    """In the slow tests, the server has its own fastmcp."""
    with serving(tmp_path, OPENENV_PATH + OPENENV_SERVER, kind) as url:
        options = f"agent={{openenv_url:'{url}',max_processes:1}}"
        batch, tokenizer, requests = run_episodes(
            folder, [script * 2], options, infos=[{"reset": {"goal": 5}}] * 2
        )
    outcomes = [(trace.failure, trace.turn_rewards, trace.branches) for trace in batch.traces]
    assert outcomes == [(None, rewards, [])] * 2
    assert [trace.left_unfinished for trace in batch.traces] == [kind == "mcp"] * 2
    seen = turns(tokenizer, requests[-1])[::2]
    assert "best_move" not in str(seen)
    starts = [turn[: len(start)] for turn, start in zip(seen, observations, strict=True)]
    assert starts == observations
    with pytest.raises(UserError, match="Start the server first"):
        agents_for(folder, options)


AWKWARD_SERVER = """
import sys, uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import *

class Quiz(MCPEnvironment):
    def __init__(self):
        server = FastMCP("quiz")
        @server.tool
        def answer(text: str) -> str:
            if text != "4": raise ValueError("wrong")
            return "Right."
        super().__init__(server)
    def reset(self, seed=None, episode_id=None, done=False, drops=False, **_):
        self.drops = drops
        return Observation(metadata={"question": "2 + 2?"}, done=done)
    async def step_async(self, action, **options):
        seen = await super().step_async(action, **options)
        if isinstance(action, CallToolAction):
            seen.reward, seen.done = -1 if seen.error else 1, True
        elif self.drops:
            drops.append(True)
        return seen
    def _step_impl(self, action, **_):
        raise NotImplementedError
    @property
    def state(self):
        return State()

app, drops = create_fastapi_app(Quiz, CallToolAction, CallToolObservation), []

async def proxy(scope, receive, send):
    "It wants a key, and closes a connection between two steps, as a proxy does with an idle one."
    async def forward(message):
        await send(message)
        if drops and drops.pop():
            await send({"type": "websocket.close"})
    if scope["type"] != "lifespan" and (b"x-key", b"open") not in scope["headers"]:
        return await send({"type": "http.response.start", "status": 401})
    await app(scope, receive, forward)

uvicorn.run(proxy, port=int(sys.argv[1]), log_level="critical")
"""


@needs_openenv
def test_an_openenv_server_with_a_key_and_one_session(folder, tmp_path):
    infos = [{}] * 4 + [{"reset": {"drops": True}}, {"reset": {"done": True}}]
    with serving(tmp_path, OPENENV_PATH + AWKWARD_SERVER) as url:
        with pytest.raises(UserError, match=r"Give its key in .*openenv_headers"):
            agents_for(folder, f"agent.openenv_url='{url}'")
        options = f"agent={{openenv_url:'{url}',openenv_headers:{{X-Key:open}}}}", NO_RETRY
        batch, tokenizer, requests = run_episodes(
            folder, [[call("answer", text="5")] * 5], *options, infos=infos
        )
    *played, dropped, done = batch.traces
    outcomes = [(trace.failure, trace.turn_rewards, trace.replies) for trace in played]
    assert outcomes == [(None, [-1], 1)] * 4
    assert "2 + 2?" in turns(tokenizer, requests[0])[0]
    assert any("max_concurrent_envs is 1" in note for trace in batch.traces for note in trace.notes)
    assert dropped.is_outage
    assert "has dropped the session" in dropped.failure
    assert not dropped.turn_rewards
    assert done.is_outage and "done as soon as it is reset" in done.failure and not done.replies


@pytest.mark.parametrize(
    "client", ["newest", pytest.param("that of OpenEnv", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("transport", ["stdio", pytest.param("http", marks=pytest.mark.slow)])
def test_an_mcp_server(folder, tmp_path, monkeypatch, client, transport):
    if client != "newest":
        put_on_path(monkeypatch, FASTMCP_3)
    with serving(tmp_path, MCP_SERVER if transport == "http" else "") as url:
        (tmp_path / "sums.py").write_text(MCP_SERVER)
        local = {"command": sys.executable, "args": [f"{tmp_path}/sums.py"], "env": {"UNIT": " m"}}
        file = tmp_path / "mcp.json"
        file.write_text(
            json.dumps(
                {"mcpServers": {"sums": local if transport == "stdio" else {"url": f"{url}/mcp"}}}
            )
        )
        [schema] = schemas = read_schemas(MultiTurnConfig(mcp_config_path=str(file)), 60)
        script = [call("add", a=3, b=4), call("add", a=3), "7"]
        batch, tokenizer, requests = run_episodes(
            folder, [script], f"multi_turn.mcp_config_path={file}", schemas=schemas
        )
    assert schema["function"]["description"] == "Add two numbers."
    assert schema["function"]["parameters"]["required"] == ["a", "b"]
    _, answer, error = turns(tokenizer, requests[-1])[::2]
    assert answer == "tool: 7" + " m" * (transport == "stdio")
    assert error.startswith("tool: Error: McpToolError")
    assert batch.traces[0].faults == {"exception": 1}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "must be JSON with an object named mcpServers"),
        (
            '{"mcpServers": {"a": {"command": "${ABSENT}"}}}',
            "the server a of .* needs the variable ABSENT",
        ),
        (
            '{"mcpServers": {"a": {"url": "", "transport": "ws"}}}',
            "has the transport ws. Use stdio, http or sse",
        ),
        ('{"mcpServers": {"a": {"command": "absent"}}}', "the server a of .* does not answer"),
        ('{"mcpServers": {"a": {"command": "false"}}}', "the server a of .* does not answer"),
    ],
)
def test_mcp_servers_that_do_not_start(tmp_path, text, cause):
    (tmp_path / "mcp.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_schemas(MultiTurnConfig(mcp_config_path=f"{tmp_path}/mcp.json"), 60)
