"""The error for what Tandem will not let an environment do."""

from contextvars import ContextVar

episode_refusals: ContextVar[list[str]] = ContextVar("episode_refusals")
"""What has been refused in the running episode. An environment may swallow the error."""


class NotAllowedError(Exception):
    """Its message has the cause and the cure."""

    is_explained = True

    def __init__(self, message: str) -> None:
        super().__init__(message)
        episode_refusals.get([]).append(message)
