"""Keep the job's secrets from the processes that act for the model: agents and tools."""

import os
import re
from collections.abc import Collection

from config.errors import raise_problems
from config.schema.keys import ROLLOUT
from config.secrets import is_secret_name, redacted, remember

KEY = f"{ROLLOUT}.agent.pass_env"
# These may look like secrets, but hold none, and programs break without them.
NEEDED = re.compile(r"(OLD)?PWD|HOME|TMPDIR|(PYTHON|LD_LIBRARY_)?PATH|GIT_CONFIG_KEY_\d+")
# Such a value makes a variable a setting, as in MAX_TOKEN=512 or USE_AUTH=false.
SETTING = re.compile(r"\d{0,5}|true|false|yes|no|on|off", re.IGNORECASE)


def variables_without_secrets(passed: Collection[str]) -> dict[str, str]:
    """Return this process's variables, with no secrets but the `passed` ones, which must be set."""
    raise_problems(
        f"{KEY} names {name}, which is not set. Export it, or remove it from the list."
        for name in passed
        if name not in os.environ
    )
    for name in filter(_is_secret, passed):
        remember(os.environ[name])
    return {
        name: value for name, value in os.environ.items() if name in passed or not _is_secret(name)
    }


def withheld_advice(failure: str, passed: Collection[str]) -> str:
    """Return the cure if a failure's last lines mention a withheld variable, or else nothing."""
    words = set(re.findall(r"\w+", "\n".join(failure.strip().splitlines()[-5:])))
    names = sorted(
        name for name in words & os.environ.keys() if name not in passed and _is_secret(name)
    )
    if not names:
        return ""
    return (
        f"Agents and tools do not get the job's secrets, such as {names[0]}. "
        f"To pass it, set '{KEY}=[{','.join([*passed, *names])}]'."
    )


def _is_secret(name: str) -> bool:
    value = os.environ[name]
    if NEEDED.fullmatch(name) or SETTING.fullmatch(value):
        return False
    return is_secret_name(name) or redacted(value) != value
