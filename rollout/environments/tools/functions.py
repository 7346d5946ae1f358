"""Turn plain functions into tools, with or without verl's `@function_tool`."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import pydantic

from rollout.chat.tool_values import function_schema, text_and_images
from rollout.environments.tools import BaseTool, OpenAIFunctionToolSchema, ToolResponse

Result = tuple[Any, float, dict]


class FunctionTool(BaseTool):
    """A plain function as a tool.

    Its type hints give the schema, and validate and convert the model's arguments.
    """

    def __init__(self, function: Any) -> None:
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(function_schema(function)))
        self._function = pydantic.validate_call(function)
        self._is_async = inspect.iscoroutinefunction(function)

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Result:
        return await _call(self._function, parameters, self._is_async), 0.0, {}


class DecoratedTool(BaseTool):
    """A function under verl's decorator.

    It gets the arguments unchecked, and may return a reward with its output.
    """

    def __init__(self, function: Any, schema: Any) -> None:
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(schema))
        self._function = function

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Result:
        result = await _call(
            self._function, parameters, inspect.iscoroutinefunction(self._function)
        )
        parts = result if isinstance(result, tuple) else (result,)
        if not 1 <= len(parts) <= 3:
            raise TypeError(
                "a tuple must hold the output, and then optionally a reward and metrics"
            )
        output, reward, *_metrics = *parts, 0.0
        if isinstance(output, ToolResponse | dict) or text_and_images(output, str)[1]:
            return output, reward, {}
        return str(output), reward, {}


DECORATED: list[DecoratedTool] = []


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Register a function as a tool, as verl does.

    Without a `schema`, it needs a Google-style docstring.
    """

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tool = DecoratedTool(function, schema or _schema_of(function))
        tool.name = tool.tool_schema.function.name = (
            name if isinstance(name, str) else function.__name__
        )
        DECORATED.append(tool)
        return function

    return register(name) if callable(name) else register


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # Only these tools should pay for the import.

    schema = get_json_schema(function)
    schema["function"].pop("return", None)
    return schema


async def _call(function: Any, parameters: dict[str, Any], is_async: bool) -> Any:
    return await (function(**parameters) if is_async else asyncio.to_thread(function, **parameters))
