"""Settings for the agent that runs each episode."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.library_tasks import VerifiersConfig
from config.schema.workspace import WorkspaceConfig


@dataclass(frozen=True)
class AgentConfig:
    """The agent that runs each episode."""

    default_agent_loop: Literal["single_turn_agent", "tool_agent"] | None = setting(None)
    """Agent loop for rows without an agent_name; null chooses tool_agent if multi_turn.enable is
    set."""
    command: str | None = setting(None)
    """Shell command that runs one episode, with the row on its standard input and the model behind
    OPENAI_BASE_URL."""
    printed_score: bool | None = setting(None)
    """Count the score that a command prints; null counts it only if no reward function is named."""
    pass_env: list[str] = setting([])
    """Names of the job's secret environment variables that agents and tools may have."""
    path: str | None = setting(None)
    """Python file with an agent function or an environment class, which then runs every row."""
    name: str = setting("run")
    """Name of the function or class in that file."""
    openenv_url: str | None = setting(None)
    """URL of an OpenEnv server, which then runs every row."""
    openenv_headers: dict[str, Any] = setting({})
    """HTTP headers for the OpenEnv server, such as Authorization."""
    verifiers: VerifiersConfig = section(VerifiersConfig)
    timeout_s: float = setting(600.0, above=0)
    """Timeout in seconds for what an episode does between two generation calls."""
    max_processes: int | None = setting(None, at_least=1)
    """Maximum agents that run at once per engine replica; null is 256, or fewer if the node has
    little memory."""
    max_contexts: float = setting(8.0, at_least=1)
    """Maximum tokens in all branches of an episode, as a multiple of the context length."""
    host: str = setting("127.0.0.1")
    """Address on which the agents' endpoint listens; 0.0.0.0 opens it to other machines."""
    images: bool = setting(False)
    """Let tools, environments and agents show images to the model, even if the data has none."""
    keep_thinking: bool = setting(False)
    """Keep earlier turns as they were sampled, even where the chat template would drop their
    thinking."""
    workspace: WorkspaceConfig = section(WorkspaceConfig)

    @property
    def is_custom(self) -> bool:
        """Whether the user's own agent or environment runs the episodes."""
        return bool(self.command or self.path or self.openenv_url or self.verifiers.name)
