"""Keep secrets out of Ray's runtime environment, which Ray logs and shows in its dashboard."""

from typing import Any

from config.secrets import is_secret_name, secrets_in_variable

INSTALLERS = {"pip", "uv", "conda"}
withheld: dict[str, str] = {}
"""The variables that Ray has not been given. Each worker gets them as the argument of a call."""


def withhold_secrets(ray_init: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `ray.init` without secret variables, which are then `withheld`."""
    runtime = ray_init.get("runtime_env")
    variables = runtime.get("env_vars") if isinstance(runtime, dict) else None
    # An installer runs before any worker does, and may need a key for its index.
    if not runtime or not isinstance(variables, dict) or INSTALLERS & runtime.keys():
        return ray_init
    withheld.update({name: value for name, value in variables.items() if _is_private(name, value)})
    public = {name: value for name, value in variables.items() if name not in withheld}
    return ray_init | {"runtime_env": runtime | {"env_vars": public}}


def _is_private(name: str, value: Any) -> bool:
    # Ray reads its own variables before a worker starts, and fills in each `${NAME}` on its node.
    if not isinstance(value, str) or name.startswith("RAY_") or "${" in value:
        return False
    return is_secret_name(name) or bool(secrets_in_variable(name, value))
