"""Load a user's tools: classes that verl's YAML file lists, and plain functions."""

import importlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.user_code import import_file
from rollout.environments.tools.files import KEY
from rollout.environments.tools.functions import DecoratedTool, FunctionTool
from tandem_internal.tool_classes import DECORATED, BaseTool, OpenAIFunctionToolSchema

FIX_PLAIN = "Give it hints of types that JSON has, or start its name with an underscore."
FIX_DECORATED = "Give it type hints and a Google-style docstring, or a schema."


def function_tools(file: Path) -> Iterator[BaseTool]:
    """Yield the file's `@function_tool` functions, or its `__all__`, or its public functions."""
    DECORATED.clear()
    module = import_file(file, f"{KEY}.function_tool_path")
    public = [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    ]
    try:
        for function, name, schema in DECORATED:
            yield DecoratedTool(function, name, schema)
        for name in [] if DECORATED else getattr(module, "__all__", public):
            yield FunctionTool(getattr(module, name))
    except Exception as error:  # pydantic and transformers refuse a function in several ways.
        raise UserError(
            f"{KEY}.function_tool_path: {name} of {file} cannot be a tool: "
            f"{first_line(error):.200} {FIX_DECORATED if DECORATED else FIX_PLAIN}"
        ) from None


def listed_tools(file: Path, entries: list[Any]) -> Iterator[BaseTool]:
    """Yield an instance of each tool class that a YAML file in verl's format lists."""
    for number, entry in enumerate(entries, start=1):
        try:
            module, _, name = entry["class_name"].rpartition(".")
            config = entry.get("config") or {}
            if config.get("type", "native") != "native":
                raise ValueError(
                    f"it is not native. Name the file of an MCP server in {KEY}.mcp_config_path"
                )
            schema = entry.get("tool_schema") and OpenAIFunctionToolSchema.model_validate(
                entry["tool_schema"]
            )
            yield getattr(importlib.import_module(module), name)(config=config, tool_schema=schema)
        except Exception as error:  # The class is the user's.
            raise UserError(
                f"{KEY}.tool_config_path: {file}, tool {number}, cannot be built: "
                f"{type(error).__name__}: {first_line(error)}"
            ) from None
