"""Load a user's tools: classes that verl's YAML file lists, and plain functions."""

import asyncio
import importlib
import inspect
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic
import yaml

from config.errors import UserError, first_line
from config.schema import ROLLOUT
from config.system.user_code import import_file
from reward.function import plain
from reward.tools import BaseTool, OpenAIFunctionToolSchema, ToolResponse

KEY = f"{ROLLOUT}.multi_turn"


class FunctionTool(BaseTool):
    """Its type hints give the schema, and check and convert what the model passes."""

    def __init__(self, function: Any) -> None:
        parameters = pydantic.TypeAdapter(function).json_schema()
        parameters.pop("additionalProperties", None)
        for parameter in parameters.get("properties", {}).values():
            parameter.pop("title", None)
        own = {"name": function.__name__, "description": inspect.getdoc(function) or "", "parameters": parameters}
        super().__init__({}, OpenAIFunctionToolSchema.model_validate({"function": own}))
        self._function, self._is_async = pydantic.validate_call(function), inspect.iscoroutinefunction(function)

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[ToolResponse, float, dict]:
        result = await (
            self._function(**parameters) if self._is_async else asyncio.to_thread(self._function, **parameters)
        )
        text = result if isinstance(result, str) else json.dumps(plain(result), ensure_ascii=False)
        return ToolResponse(text=text), 0.0, {}


def function_tools(file: Path) -> Iterator[BaseTool]:
    """The file's own functions whose names start with no underscore, or those in its `__all__`."""
    module = import_file(file, f"{KEY}.function_tool_path")
    own = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
    ]
    for name in getattr(module, "__all__", own):
        try:
            yield FunctionTool(getattr(module, name))
        except Exception as error:  # pydantic refuses a hint in several ways.
            raise UserError(
                f"{KEY}.function_tool_path: {name} of {file} cannot be a tool: {first_line(error):.200} Give it "
                "hints of types that JSON has, or start its name with an underscore."
            ) from None


def listed_tools(file: Path) -> Iterator[BaseTool]:
    place = f"{KEY}.tool_config_path: {file}"
    try:
        entries = list(yaml.safe_load(file.read_bytes())["tools"])
    except OSError as error:
        raise UserError(f"{place} cannot be read ({error.strerror}). Check the path.") from None
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise UserError(
            f"{place} must be YAML with a list named tools ({' '.join(str(error).split()):.200})."
        ) from None
    for number, entry in enumerate(entries, start=1):
        try:
            module, _, name = entry["class_name"].rpartition(".")
            if (config := entry.get("config") or {}).get("type", "native") != "native":
                raise ValueError("only native tools are offered; call the server from a function tool")
            schema = entry.get("tool_schema") and OpenAIFunctionToolSchema.model_validate(entry["tool_schema"])
            yield getattr(importlib.import_module(module), name)(config=config, tool_schema=schema)
        except Exception as error:  # The class is the user's.
            raise UserError(
                f"{place}, tool {number}, cannot be built: {type(error).__name__}: {first_line(error)}"
            ) from None
