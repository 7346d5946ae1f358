"""Keep secrets out of Ray's runtime environment, which Ray logs and shows in its dashboard."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from config.secrets import is_secret_name, secrets_in_variable

INSTALLERS = {"pip", "uv", "conda"}
withheld: dict[str, str] = {}
"""The variables that Ray has not been given. Each worker gets them as the argument of a call."""


@contextmanager
def withholding_secrets(ray_init: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `ray.init` without secret variables, which are then `withheld`."""
    runtime = ray_init.get("runtime_env")
    # An installer runs before any worker does, and may need a key for its index.
    if not isinstance(runtime, dict) or INSTALLERS & runtime.keys():
        yield ray_init
        return
    variables = runtime.get("env_vars")
    if isinstance(variables, dict):
        withheld.update(
            {name: value for name, value in variables.items() if _is_private(name, value)}
        )
        public = {name: value for name, value in variables.items() if name not in withheld}
        runtime = runtime | {"env_vars": public}
    try:
        yield ray_init | {"runtime_env": runtime}
    finally:
        withheld.clear()


def _is_private(name: str, value: Any) -> bool:
    # Ray reads its own variables before a worker starts, and fills in each `${NAME}` on its node.
    if not isinstance(value, str) or name.startswith("RAY_") or "${" in value:
        return False
    return is_secret_name(name) or bool(secrets_in_variable(name, value))
