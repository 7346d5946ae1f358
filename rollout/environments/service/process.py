"""The start and the end of the agent service's process.

It imports little, since it may have to do without torch.
"""

import faulthandler
import os
import sys
import traceback
from contextlib import closing, suppress
from typing import Any

from config.errors import UserError
from tandem_internal.channel import Channel
from tandem_internal.machine import environment_with
from tandem_internal.paths import TANDEM_ROOT


def serve(channel: Channel) -> None:
    """Build the agents, report no events or why they cannot start, and serve until the end."""
    faulthandler.enable()
    with suppress(ConnectionError):
        try:
            agents = _receive_builder(channel)()
        except Exception as error:
            channel.send(sendable(error))
        else:
            from rollout.environments.service.server import Server

            with closing(agents):
                channel.send([])
                Server(channel, agents).run()
    os._exit(0)  # A thread that a plugin has started must not keep it alive.


def sendable(error: Exception) -> Exception:
    """Return an error for the worker to raise, which it is sure to be able to unpickle."""
    if isinstance(error, UserError):
        return UserError(*error.problems)
    report = RuntimeError(
        f"The process that serves the agents raised {type(error).__name__}: {error}"
    )
    report.add_note("".join(traceback.format_exception(error)).rstrip())
    return report


def _receive_builder(channel: Channel) -> Any:
    """Return the function that builds the agents."""
    needs_torch = channel.receive()
    if not needs_torch:
        # transformers imports torch wherever it finds it, which takes more time and memory than all
        # else here.
        sys.modules["torch"] = None  # type: ignore[assignment]
        with environment_with({"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}):
            import transformers  # noqa: F401
    sys.path.insert(0, str(TANDEM_ROOT))  # Unpickling imports more of Tandem's packages.
    build = channel.receive()
    sys.path.remove(str(TANDEM_ROOT))
    return build
