"""What an agent gets back from its conversation.

Agents' processes import this, so it needs no large library.
"""

from dataclasses import dataclass, field
from typing import Any

from rollout.chat.tool_calls import ToolCall

MAX_REQUEST_BYTES = 2**24


@dataclass(frozen=True)
class Reply:
    """One assistant turn."""

    text: str
    """All that the model wrote before any stop sequence, with its thinking and its calls."""
    tool_calls: list[ToolCall]
    was_cut: bool
    """Whether it ran into a length limit."""
    message: dict[str, Any] = field(default_factory=dict)
    """The turn as a chat message, with any `reasoning_content` and `tool_calls`."""
    stop: str | None = None
    """The stop sequence that ended it."""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    log_probs: list[dict[str, Any]] = field(default_factory=list)
    """If the request asked for them, each token with its log-prob, in OpenAI's form."""


class ToolOutput(str):
    """A tool's text, which takes the tool's images along when it is added to a conversation."""

    images: list[str]

    def __new__(cls, text: str, images: list[str] | None = None) -> "ToolOutput":
        output = super().__new__(cls, text)
        output.images = images or []
        return output


class RefusedError(Exception):
    """A request is malformed, or asks for something that cannot be honoured."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status with which the endpoint reports it."""


class LimitReachedError(RefusedError):
    """The episode has used up its turns or tokens.

    If an agent does not catch this, the episode just ends.
    """

    def __init__(self, message: str, tokens: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.tokens, self.limit = tokens, limit


class AgentFailedError(Exception):
    """An agent has raised, crashed or broken a limit. The message is the whole report."""


def with_images(text: str, images: list[str]) -> str | list[dict[str, Any]]:
    """Return a message's content in OpenAI's form. `images` are data URLs."""
    if not images:
        return str(text)
    return [
        *({"type": "image_url", "image_url": {"url": url}} for url in images),
        {"type": "text", "text": str(text)},
    ]
