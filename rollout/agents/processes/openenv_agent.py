"""Play an OpenEnv server through its own client, with a session for each episode."""

import functools
import json
import urllib.request
from typing import Any

from config.errors import UserError, first_line
from config.schema.keys import ROLLOUT
from config.secrets import redacted
from rollout.agents.processes.environments import Actions, Step, ToolError, play, without_accuracy
from rollout.agents.processes.remote import Agent, RemoteConversation
from rollout.agents.tool_calls import ToolCall

KEY = f"{ROLLOUT}.agent.openenv_url"
SCHEMA_TIMEOUT_S = 30
ACTION_TOOL = "act"


def openenv_agent(url: str) -> Agent:
    """Ask the server what its actions are, and return an agent that takes them."""
    try:
        from openenv.core import GenericEnvClient
    except ImportError as error:
        fix = "Install the extra `openenv` or, beside vLLM, run `pip install fastmcp && pip install --no-deps openenv`."
        raise UserError(f"{KEY} needs OpenEnv's client ({error}). {fix}") from None
    try:
        with urllib.request.urlopen(f"{url.rstrip('/')}/schema", timeout=SCHEMA_TIMEOUT_S) as response:
            schema = json.load(response)["action"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            redacted(f"{KEY}: {url} gives no schema: {first_line(error)}. Start the server first.")
        ) from None
    schema["properties"] = {name: own for name, own in schema.get("properties", {}).items() if name != "metadata"}

    def run(row: dict[str, Any], conversation: RemoteConversation) -> Any:
        with GenericEnvClient(base_url=url).sync() as client:
            options = {
                name: value for name, value in (row["extra_info"].get("reset") or {}).items() if value is not None
            }
            opening = _as_step(client.reset(**options)).observation
            return without_accuracy(play(row, conversation, opening, _actions(client, schema)))

    return run


def _actions(client: Any, schema: dict[str, Any]) -> Actions:
    fields = schema["properties"]
    if "tool_name" in fields:
        listed = client.step({"type": "list_tools"}).observation["tools"]
        schemas = [_tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed]
        return Actions(schemas, functools.partial(_call_listed_tool, client))
    names = schema.get("required") or list(fields)
    if len(names) == 1 and fields[names[0]].get("type") == "string" and "enum" not in fields[names[0]]:
        return Actions([], lambda text: _as_step(client.step({names[0]: text})))
    tool = _tool(ACTION_TOOL, schema.get("description") or "Take one action in the environment.", schema)
    return Actions([tool], functools.partial(_act, client))


def _tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _act(client: Any, call: ToolCall) -> Step:
    try:
        return _as_step(client.step(call.arguments))
    except RuntimeError as error:
        if "VALIDATION_ERROR" not in str(error):  # Any other error is not the model's doing.
            raise
        raise ToolError(str(error)) from None


def _call_listed_tool(client: Any, call: ToolCall) -> Step:
    result = client.step({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
    if error := result.observation.get("error"):
        raise ToolError(error["message"])
    output = result.observation["result"]
    return Step(output.get("content", output) if isinstance(output, dict) else output, result.reward, result.done)


def _as_step(result: Any) -> Step:
    """Return a result with an observation that is its only text, or else all of its fields."""
    fields = {
        name: value for name, value in result.observation.items() if name != "metadata" and value not in (None, "")
    }
    values = list(fields.values())
    observation = values[0] if len(values) == 1 and isinstance(values[0], str) else fields or None
    return Step(observation, result.reward, result.done)
