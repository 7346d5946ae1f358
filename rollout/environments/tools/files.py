"""Read the files that list tool classes and MCP servers.

The caller of the tools does this, since it has the variables that these files name and a tool
process may not.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, OmegaConfBaseException

from config.errors import UserError, first_line
from config.schema import ROLLOUT, MultiTurnConfig, RolloutConfig
from config.secrets import remember, secrets_in_variable

KEY = f"{ROLLOUT}.multi_turn"
MCP_KEY = f"{KEY}.mcp_config_path"
MCP_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
YAML_VARIABLE = re.compile(r"\$\{oc\.env:\s*(\w+)")
TRANSPORTS = {"stdio": "stdio", "sse": "sse", "http": "http", "streamablehttp": "http"}


@dataclass(frozen=True)
class ToolSources:
    """All that a tool process needs to load its tools."""

    config: MultiTurnConfig
    classes: list[Any]
    """The entries of verl's YAML file."""
    servers: dict[str, dict[str, Any]]
    """The MCP servers by their names, each with its `transport`."""

    @staticmethod
    def read(config: MultiTurnConfig, passed: dict[str, str]) -> "ToolSources":
        """Read the files. A server that is started for the run gets the `passed` variables too."""
        classes = _read_classes(config.tool_config_path) if config.tool_config_path else []
        servers = _read_servers(config.mcp_config_path, passed) if config.mcp_config_path else {}
        _remember_secrets([classes, servers])
        return ToolSources(config, classes, servers)


def named_variables(rollout: RolloutConfig) -> dict[str, str]:
    """Return the variables that a run names for agents and tools, which other nodes need too."""
    names, files = list(rollout.agent.pass_env), rollout.multi_turn
    for path, pattern in (
        (files.tool_config_path, YAML_VARIABLE),
        (files.mcp_config_path, MCP_VARIABLE),
    ):
        with suppress(UserError):  # A run that uses the file has reported this.
            names += [found[1] for found in pattern.finditer(_text(path, KEY))] if path else []
    return {name: os.environ[name] for name in names if name in os.environ}


def _text(path: str, key: str) -> str:
    try:
        return Path(path).expanduser().read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise UserError(
            f"{key}: {path} cannot be read ({error.strerror}). Check the path."
        ) from None


def _read_classes(path: str) -> list[Any]:
    key = f"{KEY}.tool_config_path"
    try:
        content: Any = OmegaConf.to_container(OmegaConf.create(_text(path, key)), resolve=True)
        return list(content["tools"])
    except InterpolationResolutionError as error:
        raise UserError(
            f"{key}: {path} has a value that is missing: {first_line(error)}. "
            r"Set it, or write \${ for those two characters."
        ) from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, KeyError, TypeError) as error:
        cause = " ".join(str(error).split())
        raise UserError(
            f"{key}: {path} must be YAML with a list named tools ({cause:.200})."
        ) from None


def _read_servers(path: str, passed: dict[str, str]) -> dict[str, dict[str, Any]]:
    try:
        entries = json.loads(_text(path, MCP_KEY))["mcpServers"]
        return {
            name: _server(entry, passed, origin=f"{MCP_KEY}: the server {name} of {path}")
            for name, entry in entries.items()
            if entry.get("enabled", True) and not entry.get("disabled")
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{MCP_KEY}: {path} must be JSON with an object named mcpServers ({first_line(error)})."
        ) from None


def _server(entry: dict[str, Any], passed: dict[str, str], origin: str) -> dict[str, Any]:
    server = _expanded(entry, origin)
    if "url" not in server:
        usual = "stdio"
    else:
        usual = "sse" if urlsplit(server["url"]).path.rstrip("/").endswith("/sse") else "http"
    written = server.get("transport") or server.get("type") or usual
    if not (transport := TRANSPORTS.get(re.sub("[-_]", "", written).lower())):
        raise UserError(f"{origin} has the transport {written}. Use stdio, http or sse.")
    if (needed := "command" if transport == "stdio" else "url") not in server:
        raise UserError(
            f"{origin} has no {needed}. Give it a command, or the url of one that is running."
        )
    return server | {"transport": transport, "env": passed | (server.get("env") or {})}


def _expanded(value: Any, origin: str) -> Any:
    """Return a value with each `${NAME}` and `${NAME:-default}` in its texts filled in."""

    def variable(found: re.Match[str]) -> str:
        name, default = found.groups()
        if default is None and name not in os.environ:
            raise UserError(f"{origin} needs the variable {name}, which is not set. Export it.")
        return os.environ.get(name) or default or ""

    if isinstance(value, dict):
        return {name: _expanded(item, origin) for name, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, origin) for item in value]
    return MCP_VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _remember_secrets(value: Any, name: str = "") -> None:
    """Have the keys that are written in a file hidden, as those of the environment are."""
    if isinstance(value, dict):
        for inner_name, item in value.items():
            # The description of a parameter named `key` is no secret.
            if inner_name != "tool_schema":
                _remember_secrets(item, str(inner_name))
    elif isinstance(value, list):
        for item in value:
            _remember_secrets(item, name)
    elif isinstance(value, str):
        for secret in secrets_in_variable(name, value):
            remember(secret)
