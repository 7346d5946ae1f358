"""Decide whether the error of a tool or an environment is an outage.

A refused connection is one only if the model cannot have chosen the server. Otherwise a policy that is losing could
fetch a dead address, and so have its episode left out.
"""

import re
import traceback
from typing import Any

from config.failures import is_outage, stated_kind
from config.secrets import is_secret_name

CHOOSING_NAME = re.compile(
    r"(?<![a-z])(ur[li]|link|href|host(name)?|port|addr(ess)?|ip|endpoint|server|domain|(web)?site"
    r"|ref|selector|element|user(name)?)s?(?![a-z])"
)
"""The parameters by which a model picks a server, a link to follow or an account."""
ADDRESS = re.compile(r"://|\blocalhost\b|\b\d{1,3}(\.\d{1,3}){3}\b|^[\w-]+(\.[\w-]+)*\.[a-z]{2,}([:/]\S*)?$")
SEARCHED_CHARACTERS = 100_000
DOUBT = (
    "A tool's error looks like an outage, but the model's arguments may have caused it, so the model is shown it and "
    "is trained on. If the model cannot cause it, raise tandem.InfrastructureError in its place."
)


def is_tool_outage(error: BaseException, arguments: Any) -> bool:
    """Return whether an error is stated to be an outage, or says that a server of the tool's own choice is down."""
    if stated_kind(error) or not is_outage(error):
        return is_outage(error)
    return not (_may_choose_server(arguments) or _is_from_evaluated_text(error))


def _may_choose_server(value: Any) -> bool:
    if isinstance(value, dict):
        names = (re.sub("(?<=[a-z])(?=[A-Z])", "_", str(name)).lower() for name in value)
        if any(CHOOSING_NAME.search(name) or is_secret_name(name) for name in names):
            return True
        value = list(value.values())
    if isinstance(value, list):
        return any(map(_may_choose_server, value))
    return isinstance(value, str) and (len(value) > SEARCHED_CHARACTERS or bool(ADDRESS.search(value.strip())))


def _is_from_evaluated_text(error: BaseException | None) -> bool:
    """Return whether an error has passed through `exec` or `eval`, whose code the model may have written."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(file.startswith("<") and not file.startswith("<frozen") for file in files):
            return True
        error = error.__cause__ or error.__context__
    return False
