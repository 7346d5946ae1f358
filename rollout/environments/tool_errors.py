"""Decide whether the error of a tool or an environment is an outage.

A refused connection is one only if the model cannot have chosen the server. Otherwise a policy that
is losing could fetch a dead address, and so have its episode left out.
"""

import re
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import Any

from config.failures import causes, http_statuses, is_outage, stated_kind
from config.secrets import is_secret_name

CHOOSING_NAME = re.compile(
    r"(?<![a-z])(ur[li]|link|href|host(name)?|port|addr(ess)?|ip|endpoint|server|domain|(web)?site"
    r"|ref|selector|element|user(name)?)s?(?![a-z])"
)
"""The parameters by which a model picks a server, a link to follow or an account."""
ADDRESS = re.compile(
    r"://|\blocalhost\b|\b\d{1,3}(\.\d{1,3}){3}\b|^[\w-]+(\.[\w-]+)*\.[a-z]{2,}([:/]\S*)?$", re.I
)
USUAL_PORTS = {"80", "443"}
OVERLOAD_STATUSES = 429, 503, 529
SEARCHED_CHARACTERS = 100_000
DOUBT = (
    "A tool's error looks like an outage, but the model's arguments may have caused it, so the "
    "model is shown it and is trained on. If the model cannot cause it, raise "
    "tandem.InfrastructureError in its place."
)


def is_tool_outage(error: BaseException, arguments: Any, written: Iterable[Any] = ()) -> bool:
    """Return whether an error is a stated outage, or says that the tool's own server is down.

    `written` is what the model has written in the episode, since a tool may keep an address from an
    earlier call.
    """
    if not is_outage(error):
        return False
    tracebacks = reversed([cause.__traceback__ for cause in causes(error)])
    frames = [frame for one in tracebacks for frame, _ in traceback.walk_tb(one)]
    if stated_kind(error):
        return not (frames and _is_evaluated(frames[-1]))
    if _may_choose_server(arguments) or any(map(_is_evaluated, frames)):
        return False
    server = _server_of(frames)
    # A host such as `search` is an ordinary word of a reply.
    return not (
        _names(arguments, server)
        or _names(list(written), {part for part in server if not part.isalpha()})
    )


def is_certain_outage(error: BaseException) -> bool:
    """Return whether an outage is stated or is an overload.

    Only those may hit one call and spare the next.
    """
    statuses = (status for cause in causes(error) for status in http_statuses(cause))
    return bool(stated_kind(error)) or any(status in OVERLOAD_STATUSES for status in statuses)


def _may_choose_server(value: Any) -> bool:
    if isinstance(value, dict):
        names = (re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name)).lower() for name in value)
        if any(CHOOSING_NAME.search(name) or is_secret_name(name) for name in names):
            return True
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_may_choose_server, value))
    return isinstance(value, str) and (
        len(value) > SEARCHED_CHARACTERS or bool(ADDRESS.search(value.strip()))
    )


def _server_of(frames: list[FrameType]) -> set[str]:
    """Return the host and the port that a client was connecting to.

    Most errors do not say, but their frames do.
    """
    values = [frame.f_locals.get(name) for frame in frames for name in ("host", "port")]
    return {str(value) for value in values if value and isinstance(value, str | int)} - USUAL_PORTS


def _names(value: Any, words: set[str]) -> bool:
    if isinstance(value, dict | list):
        return any(
            _names(item, words) for item in (value.values() if isinstance(value, dict) else value)
        )
    return any(re.search(rf"(?i)(?<![\w.]){re.escape(word)}(?!\w)", str(value)) for word in words)


def _is_evaluated(frame: FrameType) -> bool:
    """Return whether code is run by `exec` or `eval`, so that the model may have written it."""
    file = frame.f_code.co_filename
    return file.startswith("<") and not file.startswith("<frozen")
