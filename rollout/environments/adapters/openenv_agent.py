"""Play an OpenEnv server, with a session for each episode."""

import ctypes
import functools
import importlib.util
import itertools
import json
import mmap
import random
import time
import urllib.request
from contextlib import closing
from typing import Any

from config.errors import UserError, first_line
from config.schema.keys import ROLLOUT
from config.secrets import redacted
from rollout.chat.tool_calls import ToolCall
from rollout.environments.adapters.classes import Actions, OutageError, Step, play, without_accuracy
from rollout.environments.adapters.openenv_session import ServerError, Session
from rollout.environments.remote import Agent, RemoteConversation

KEY = f"{ROLLOUT}.agent.openenv_url"
SCHEMA_TIMEOUT_S = 30
LONGEST_WAIT_S = 4.0
ACTION_TOOL = "act"


def openenv_agent(url: str, headers: dict[str, str]) -> Agent:
    """Ask the server what its actions are, and return an agent that takes them."""
    if not importlib.util.find_spec("websockets"):
        raise UserError(f"{KEY} needs the library websockets. Install the extra `openenv`.")
    headers = {name: str(value) for name, value in headers.items()}
    schema, line = _action_schema(url, headers), _Line(url, headers)

    def run(row: dict[str, Any], conversation: RemoteConversation) -> Any:
        given = row["extra_info"].get("reset") or {}
        options = {name: value for name, value in given.items() if value is not None}
        session, opening = line.reset_session(options, conversation)
        with closing(session):
            return without_accuracy(play(row, conversation, opening, _actions(session, schema)))

    return run


def _action_schema(url: str, headers: dict[str, str]) -> dict[str, Any]:
    try:
        request = urllib.request.Request(f"{url.rstrip('/')}/schema", headers=headers)
        with urllib.request.urlopen(request, timeout=SCHEMA_TIMEOUT_S) as response:
            schema = json.load(response)["action"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        is_locked = getattr(error, "code", None) in (401, 403)
        fix = (
            f"Give its key in {ROLLOUT}.agent.openenv_headers."
            if is_locked
            else "Start the server first."
        )
        raise UserError(
            redacted(f"{KEY}: {url} gives no schema: {first_line(error)}. {fix}")
        ) from None
    fields = {name: own for name, own in schema.get("properties", {}).items() if name != "metadata"}
    return schema | {"properties": fields}


class _Line:
    """The episodes that wait for a session. It is created before their processes are forked."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._url, self._headers = url, headers
        self._served = ctypes.c_int64.from_buffer(mmap.mmap(-1, 8))
        """A count that all those processes share. It changes whenever one has got a session."""

    def reset_session(
        self, options: dict[str, Any], conversation: RemoteConversation
    ) -> tuple[Session, Step]:
        """Return a session and the result of its reset, once the server has room for it."""
        served = None
        for attempt in itertools.count():
            session = Session(self._url, self._headers)
            try:
                opening = _as_step(session.request("reset", options))
            except ServerError as error:
                session.close()
                if error.code != "CAPACITY_REACHED":
                    raise OutageError(f"The OpenEnv server cannot reset: {error}") from None
                # If the line stands still, the episode's timeout ends the wait.
                if served != self._served.value:
                    served = self._served.value
                    conversation.tell(
                        "wait_in_line",
                        note="Episodes wait for the OpenEnv server, whose max_concurrent_envs is "
                        f"{error.max_sessions}. Raise that for a faster run.",
                    )
                time.sleep(random.uniform(0, min(0.1 * (attempt + 1), LONGEST_WAIT_S)))
            else:
                break
        self._served.value += 1
        return session, opening


def _actions(session: Session, schema: dict[str, Any]) -> Actions:
    fields = schema["properties"]
    if "tool_name" in fields:
        listed = session.request("step", {"type": "list_tools"})["observation"]["tools"]
        schemas = [
            _tool(tool["name"], tool["description"], tool["input_schema"]) for tool in listed
        ]
        return Actions(schemas, functools.partial(_call_listed_tool, session))
    names = schema.get("required") or list(fields)
    only = fields[names[0]] if len(names) == 1 else {}
    if only.get("type") == "string" and "enum" not in only:
        return Actions([], lambda text: _as_step(session.request("step", {names[0]: text})))
    tool = _tool(
        ACTION_TOOL, schema.get("description") or "Take one action in the environment.", schema
    )
    return Actions([tool], functools.partial(_act, session))


def _tool(name: str, description: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def _act(session: Session, call: ToolCall) -> Step:
    try:
        return _as_step(session.request("step", call.arguments))
    except ServerError as error:
        return _refused(error)


def _call_listed_tool(session: Session, call: ToolCall) -> Step:
    try:
        result = session.request(
            "step", {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        )
    except ServerError as error:
        return _refused(error)
    step, observation = _as_step(result), result["observation"]
    if problem := observation.get("error"):
        if problem.get("error_type") == "transport_error":
            raise OutageError(
                f"The OpenEnv server cannot reach its tool {call.name}: {problem['message']}"
            )
        return step._replace(observation=problem["message"], has_failed=True)
    if "result" not in observation:  # The environment has answered in place of the tool.
        return step
    output = observation["result"]
    if not isinstance(output, dict):
        return step._replace(observation=output)
    has_failed = bool(output.get("is_error") or output.get("isError"))
    content = output.get("content", output) or output.get("structured_content")
    return step._replace(observation=content, has_failed=has_failed)


def _refused(error: ServerError) -> Step:
    """Return an error as a message for the model, or raise it if it has ended the session."""
    if error.code == "SESSION_ERROR":
        raise error
    return Step(str(error), has_failed=True)


def _as_step(result: dict[str, Any]) -> Step:
    """Return a result with an observation that is its only text, or else all of its fields.

    `metadata` is for the trainer where there are other fields: OpenEnv's chess has the engine's
    evaluation there.
    """
    fields = {
        name: value for name, value in result["observation"].items() if value not in (None, "", {})
    }
    metadata = fields.pop("metadata", None) or result.get("metadata")
    if metadata and not any(fields.values()):
        fields["metadata"] = metadata
    values = list(fields.values())
    observation = values[0] if len(values) == 1 and isinstance(values[0], str) else fields or None
    return Step(observation, result.get("reward"), bool(result.get("done")))
