"""Real MCP servers, which crash, restart and stay down."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager

import pytest

from config.schema import MultiTurnConfig
from rollout.environments.tools.client import ToolClient
from tests.support.launches import wait_until
from tests.support.peers import FASTMCP_3

SERVER = """
import os, sys
from mcp.types import EmbeddedResource, ToolAnnotations
try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer
server = MCPServer("test")

@server.tool()
def variables() -> str:
    names = "GIVEN", "OTHER", "MY_API_KEY", "PASSED_KEY"
    return " ".join(os.environ.get(name, "-") for name in names)

@server.tool(structured_output=False)
def page():
    resource = {"uri": "file:///a", "text": 'One "line".\\nTwo.'}
    return ["Found:", EmbeddedResource.model_validate({"type": "resource", "resource": resource})]

@server.tool()
def crash() -> str:
    os._exit(1)

@server.tool(annotations=ToolAnnotations.model_validate({"idempotentHint": False}))
def pay(file: str) -> str:
    print("paid", file=open(file, "a"), flush=True)
    os._exit(1)

@server.tool(annotations=ToolAnnotations.model_validate({"idempotentHint": False}))
def order() -> str:
    return str(os.getpid())

if sys.argv[1:]:
    import uvicorn
    app = server.sse_app() if sys.argv[2] == "sse" else server.streamable_http_app()
    uvicorn.run(app, port=int(sys.argv[1]), log_level="error")
else:
    server.run()
"""
PAGE = 'Found:\nOne "line".\nTwo.'


@contextmanager
def tools_of(tmp_path, servers, pass_env=()):
    """Give a function that calls a tool of these servers."""
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    config = MultiTurnConfig(mcp_config_path=f"{tmp_path}/mcp.json", tool_processes=1)
    episode = {"request_id": "", "extra_fields": {}, "tools_kwargs": {}}
    with asyncio.Runner() as runner, closing(ToolClient(config, 120, pass_env)) as pool:
        yield lambda name, **arguments: runner.run(pool.call(name, arguments, episode))


@pytest.fixture
def script(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    return f"{tmp_path}/server.py"


def test_the_files_variables_and_a_servers_resources(tmp_path, script, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "named")
    monkeypatch.setenv("PASSED_KEY", "passed")
    variables = {"GIVEN": "${MY_API_KEY}!", "OTHER": "${ABSENT:-default}"}
    servers = {
        "on": {"command": sys.executable, "args": [script], "env": variables},
        "off": {"command": "${ABSENT}", "disabled": True},
    }
    with tools_of(tmp_path, servers, ["PASSED_KEY"]) as call:
        assert call("variables").text == "named! default - passed"
        assert call("page").text == PAGE


@pytest.mark.slow
def test_a_call_that_crashes_its_server_is_the_models_fault(tmp_path, script):
    with tools_of(tmp_path, {"own": {"command": sys.executable, "args": [script]}}) as call:
        os.kill(first := int(call("order").text), signal.SIGKILL)
        assert int(call("order").text) != first, "a loss before the call is not the model's"
        assert (call("crash").fault, call("page").text) == ("exception", PAGE)
        assert call("pay", file=f"{tmp_path}/paid").fault == "exception"
    assert (tmp_path / "paid").read_text() == "paid\n"


@contextmanager
def serving(script, port, transport):
    def is_up():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen([sys.executable, script, str(port), transport]) as process:
        try:
            wait_until(is_up)
            yield
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.parametrize("client", ["newest", "oldest"])
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse?a=1")])
def test_a_lost_session_is_renewed_and_a_dead_server_is_an_outage(
    tmp_path, script, monkeypatch, client, transport, path
):
    if client == "oldest":
        if not FASTMCP_3.is_dir():
            pytest.skip("`make test-slow` installs the older client")
        monkeypatch.setenv("PYTHONPATH", str(FASTMCP_3), prepend=os.pathsep)
    monkeypatch.setattr("rollout.environments.tools.client.RETRY_DELAYS_S", ())
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    with tools_of(
        tmp_path, {"far": {"url": f"http://127.0.0.1:{port}/{path}", "transport": transport}}
    ) as call:
        for _ in range(2):
            with serving(script, port, transport):
                assert call("page").text == PAGE
        outcome = call("page")
        assert outcome.fault == "outage" and "does not answer" in outcome.text
