"""Turn plain functions into tools, with or without verl's `@function_tool`."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import pydantic

from rollout.chat.tool_values import function_schema, text_and_images
from tandem_internal.tool_classes import BaseTool, OpenAIFunctionToolSchema, ToolResponse

Result = tuple[Any, float, dict]


class FunctionTool(BaseTool):
    """A plain function as a tool.

    Its type hints give the schema, and validate and convert the model's arguments.
    """

    def __init__(self, function: Any) -> None:
        super().__init__({}, OpenAIFunctionToolSchema.model_validate(function_schema(function)))
        self._function = pydantic.validate_call(function)

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Result:
        return await _call(self._function, parameters), 0.0, {}


class DecoratedTool(BaseTool):
    """A function under verl's decorator.

    It gets the arguments unchecked, and may return a reward with its output.
    """

    def __init__(self, function: Any, name: str, schema: Any) -> None:
        super().__init__(
            {}, OpenAIFunctionToolSchema.model_validate(schema or _schema_of(function))
        )
        self.name = self.tool_schema.function.name = name
        self._function = function

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> Result:
        result = await _call(self._function, parameters)
        parts = result if isinstance(result, tuple) else (result,)
        if not 1 <= len(parts) <= 3:
            raise TypeError(
                "a tuple must hold the output, and then optionally a reward and metrics"
            )
        output, reward, *_metrics = *parts, 0.0
        if isinstance(output, ToolResponse | dict) or text_and_images(output, str)[1]:
            return output, reward, {}
        return str(output), reward, {}


def _schema_of(function: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # Only these tools should pay for the import.

    schema = get_json_schema(function)
    schema["function"].pop("return", None)
    return schema


async def _call(function: Any, parameters: dict[str, Any]) -> Any:
    # Before its release 2.10, pydantic's wrapper hides that a function is async.
    if inspect.iscoroutinefunction(getattr(function, "raw_function", function)):
        return await function(**parameters)
    return await asyncio.to_thread(function, **parameters)
