"""Settings for tools, and the limits on an episode's turns."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import setting


@dataclass(frozen=True)
class MultiTurnConfig:
    """The tools and limits of multi-turn rollouts."""

    enable: bool = setting(False)
    """Run multi-turn rollouts, in which the model can call tools."""
    tool_config_path: str | None = setting(None)
    """YAML file that lists tool classes."""
    function_tool_path: str | None = setting(None)
    """Python file whose functions become tools."""
    mcp_config_path: str | None = setting(None)
    """JSON file that lists MCP servers under mcpServers, whose tools the model can call."""
    format: str | None = setting(None)
    """Format in which the model writes tool calls; null is the one that its chat template
    writes."""
    max_assistant_turns: int | None = setting(None, at_least=1)
    """Maximum number of assistant turns in an episode."""
    max_user_turns: int | None = setting(None, at_least=0)
    """Maximum number of tool and user turns between the assistant's turns."""
    max_parallel_calls: int | None = setting(None, at_least=1)
    """Calls of a reply that run, all at once, while the rest get an error; null runs all, in
    order."""
    max_tool_response_length: int = setting(10_000, at_least=1)
    """Maximum length of a tool response in characters."""
    tool_response_truncate_side: Literal["keep_start", "keep_end", "middle", "left", "right"] = (
        setting("middle")
    )
    """Part of an overlong tool response that is kept; middle keeps both ends, left the end and
    right the start."""
    tool_timeout_s: float = setting(60.0, above=0)
    """Timeout in seconds for one tool call."""
    tool_processes: int = setting(2, at_least=1)
    """Number of processes that run tools, per engine replica."""
