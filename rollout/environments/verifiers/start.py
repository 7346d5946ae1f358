"""Turn a child of Tandem's Python into the host. This imports only the standard library.

The child's keeper needs Tandem's packages, so the other Python is started only below it.
"""

import importlib.metadata
import os
import socket
import sys
import traceback
from typing import Any

import config.failures  # noqa: F401 (The host needs it after Tandem's folder has left the path.)
from tandem_internal.channel import Channel
from tandem_internal.paths import TANDEM_ROOT

# Tandem's folder may hold other versions of the library's dependencies, so it does not stay.
BOOTSTRAP = """
import sys
sys.path.insert(0, sys.argv.pop())
from rollout.environments.verifiers.start import main
del sys.path[0]
main(int(sys.argv.pop()))
"""
RELEASE = "0.4"


def serve(channel: Channel) -> None:
    python = channel.receive()
    channel.socket.set_inheritable(True)
    arguments = [str(channel.fileno()), str(TANDEM_ROOT)]
    os.execv(python, [python, "-P", "-u", "-c", BOOTSTRAP, *arguments])


def main(descriptor: int) -> None:
    channel = Channel(socket.socket(fileno=descriptor))
    request = channel.receive()
    if problem := _installation_problem(request["key"]) or _run(request, channel):
        channel.send_json(["problem", problem])
    os._exit(0)  # A thread that the environment has started must not keep it alive.


def _installation_problem(key: str) -> str | None:
    try:
        version = importlib.metadata.version("verifiers")
    except importlib.metadata.PackageNotFoundError:
        version = None
    if version and version.startswith(f"{RELEASE}."):
        return None
    return (
        f"It needs verifiers {RELEASE}, and {sys.executable} has {version or 'none'}. Install "
        f"the extra `verifiers`, or name a Python that has the library in {key}.python."
    )


def _run(request: dict[str, Any], channel: Channel) -> str | None:
    """Do what the request asks, and return why that is not possible."""
    try:
        from rollout.environments.verifiers.hosted.serving import answer

        answer(request, channel)
    except (Exception, SystemExit) as error:
        if getattr(error, "is_explained", False):
            return str(error)
        return f"It cannot be loaded.\n{''.join(traceback.format_exception(error, limit=-3))}"
    return None
