"""The tools of OpenAI's Responses API as the plain functions that chat templates know."""

import json

from rollout.endpoint.dialect import Dialect, Json, arguments_text, function_tool

DEFAULT_NAMESPACE = "functions"
# A custom tool takes free text, which the model passes as this one argument.
TEXT_ARGUMENT = "input"
CALL_TYPES = {"function": "function_call", "custom": "custom_tool_call"}


class ResponseTools:
    """The tools of one request.

    One in a namespace is named `namespace__name`, as vLLM serves it.
    """

    def __init__(self, dialect: Dialect) -> None:
        self.functions: dict[str, Json] = {}
        self._dialect = dialect
        self._origins: dict[str, Json] = {}
        """For each function, the type, name and namespace that the item of its call has."""

    def add(self, tools: list[Json], namespace: str | None = None) -> None:
        for tool in tools:
            if tool["type"] == "namespace":
                self.add(tool["tools"], tool["name"])
            elif tool["type"] in CALL_TYPES:
                name = flat_name(tool["name"], namespace)
                parameters = (
                    {"parameters": _text_parameter(tool)} if tool["type"] == "custom" else {}
                )
                self.functions[name] = function_tool(tool | {"name": name} | parameters)
                origin = {"type": CALL_TYPES[tool["type"]], "name": tool["name"]}
                self._origins[name] = origin | ({"namespace": namespace} if namespace else {})
            else:  # Such a tool runs on OpenAI's servers, or only their models know it.
                self._dialect.ignore("a tool of the type", tool["type"])

    def item(self, call: Json) -> Json:
        """Return the output item for a call of the model's."""
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        item = {
            "type": "function_call",
            "call_id": call["id"],
            "name": name,
            **self._origins.get(name, {}),
        }
        if item["type"] == "function_call":
            return item | {"arguments": arguments_text(call)}
        text = arguments.get(TEXT_ARGUMENT, arguments)
        return item | {"input": text if isinstance(text, str) else json.dumps(text)}


def call_of(item: Json) -> Json:
    """Return the call that an input item stands for."""
    arguments = (
        item["arguments"] if item["type"] == "function_call" else {TEXT_ARGUMENT: item["input"]}
    )
    name = flat_name(item["name"], item.get("namespace"))
    return {"id": item["call_id"], "function": {"name": name, "arguments": arguments}}


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace and namespace != DEFAULT_NAMESPACE else name


def _text_parameter(tool: Json) -> Json:
    grammar = (tool.get("format") or {}).get("definition")
    description = f"Text in this grammar:\n{grammar}" if grammar else "Free text."
    properties = {TEXT_ARGUMENT: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [TEXT_ARGUMENT]}
