"""Fork tool servers from a process that has imported the library.

A task may have a server of its own, and a new Python would take seconds for each episode.
"""

import asyncio
import os
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from verifiers.v1.errors import ToolsetError
from verifiers.v1.mcp import launch

from tandem_internal.channel import Channel

POLL_S = 0.02
SHOWN_CHARACTERS = 2000


def fork_tool_servers() -> None:
    """Start the forking process. Call this before an event loop or a thread exists."""
    own_end, other_end = socket.socketpair()
    if not os.fork():
        own_end.close()
        _fork_on_request(Channel(other_end))
    other_end.close()
    forker, serve_in_runtime, lock = Channel(own_end), launch.serve_in_runtime, asyncio.Lock()

    def fork(request: dict[str, Any]) -> int:
        forker.send_json(request)
        return forker.receive()

    async def serve(server: Any, runtime: Any, **options: Any) -> int:
        if runtime.type != "subprocess":
            return await serve_in_runtime(server, runtime, **options)
        stem = runtime.workdir / f".tools-{os.urandom(4).hex()}"
        port_file, log = stem.with_suffix(".port"), stem.with_suffix(".log")
        variables = {
            "VF_CONFIG": server.config.model_dump_json(),
            "VF_STATE_URL": options.get("state_url") or "",
            "VF_STATE_SECRET": options.get("state_secret", ""),
            "MCP_PORT_FILE": str(port_file),
            "TMPDIR": str(runtime.workdir),
        }
        module = type(server).__module__
        request = {"module": module, "variables": runtime.process_env(variables), "log": str(log)}

        async def start() -> _Server:
            async with lock:
                process = _Server(await asyncio.to_thread(fork, request))
            runtime._background.append(process)  # The runtime ends it when it stops.
            return process

        # An episode that is cancelled must not leave its answer for the next one to read.
        return await _port_of(await asyncio.shield(start()), port_file, log)

    launch.serve_in_runtime = serve


class _Server:
    """What a runtime uses of `asyncio.subprocess.Process`, for a process that is not its child."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    @property
    def returncode(self) -> int | None:
        try:
            os.kill(self.pid, 0)
        except OSError:
            return 0
        return None

    async def wait(self) -> None:
        while self.returncode is None:
            await asyncio.sleep(POLL_S)


async def _port_of(server: _Server, port_file: Path, log: Path) -> int:
    """Wait until a server listens. The agent's timeout, or the one for starting, limits that."""
    while server.returncode is None:
        with suppress(OSError, ValueError):
            port = int(port_file.read_text())
            _, writer = await asyncio.open_connection("127.0.0.1", port)
            writer.close()
            return port
        await asyncio.sleep(POLL_S)
    output = log.read_text(errors="replace")[-SHOWN_CHARACTERS:] if log.exists() else ""
    raise ToolsetError(
        "A tool server has ended before it served. Its module must call its Toolset's run() as "
        f"the main program.\n{output}"
    )


def _fork_on_request(channel: Channel) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the servers.
        while True:
            request = channel.receive()
            # These are imported once, and only for an environment that has tools.
            import mcp.server.mcpserver  # noqa: F401
            import uvicorn  # noqa: F401

            if not (pid := os.fork()):
                _become_server(**request)
            channel.send_json(pid)
    finally:
        os._exit(0)


def _become_server(module: str, variables: dict[str, str], log: str) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        output = os.open(log, os.O_WRONLY | os.O_CREAT)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output, stream.fileno())
        os.chdir(Path(log).parent)
        for name in [name for name in os.environ if "API_KEY" in name.upper()]:
            del os.environ[name]  # The library withholds these from every server.
        os.environ.update(variables)
        np.random.seed()
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)
