"""What a user's file declares tools with, under verl's names.

One file may hold both tools and a reward function, so both kinds of process need these.
"""

import uuid
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, Field


class OpenAIFunctionPropertySchema(BaseModel, extra="allow"):
    """The JSON schema of one parameter."""


class OpenAIFunctionParametersSchema(BaseModel, extra="allow"):
    """The JSON schema of a function's parameters."""


class OpenAIFunctionSchema(BaseModel, extra="allow"):
    """The name, description and JSON schema of a function that a model may call."""

    name: str
    description: str = ""
    parameters: dict[str, Any] | OpenAIFunctionParametersSchema = Field(
        {}, union_mode="left_to_right"
    )


class OpenAIFunctionToolSchema(BaseModel):
    """A tool's entry in the `tools` list of a chat template, in OpenAI's format."""

    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    """What a tool returns. `image` holds PIL images, and a response with a video is an error."""

    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    """The base class of tools.

    A subclass implements `execute`, and the other methods if it keeps state.
    """

    def __init__(
        self, config: dict[str, Any], tool_schema: OpenAIFunctionToolSchema | None = None
    ) -> None:
        self.config = config
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema:
        return self.tool_schema

    async def create(
        self, instance_id: str | None = None, **kwargs: Any
    ) -> tuple[str, ToolResponse]:
        """Create the state for one call, and return its instance id."""
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict]:
        """Run the tool, and return its response, a reward and a dict of metrics."""
        raise NotImplementedError

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        """Drop the state that `create` made."""


DECORATED: list[tuple[Callable[..., Any], str, Any]] = []
"""Each function under `function_tool`, with the name and any schema of its tool."""


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    """Mark a function as a tool. Without a `schema`, it needs a Google-style docstring."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECORATED.append((function, name if isinstance(name, str) else function.__name__, schema))
        return function

    return register(name) if callable(name) else register
