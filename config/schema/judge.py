"""Settings for a language model that grades the responses."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.server import RequestConfig, ServedConfig


@dataclass(frozen=True)
class JudgeConfig:
    """A judge behind an OpenAI-style URL."""

    url: str | None = setting(None)
    """Base URL of an OpenAI-style API, such as http://host:8000/v1; null is no judge."""
    model: str | None = setting(None)
    """Name of the judge's model on that server; null takes the only one that it has."""
    api_key_env: str | None = setting(None)
    """Name of the environment variable that holds that server's API key."""
    mode: Literal["auto", "reference", "rubric", "rank"] = setting("auto")
    """Whether it compares a response with the ground truth, grades it by criteria, or ranks a
    group; auto is rubric if one is given, and else reference."""
    rubric: list[str] = setting([])
    """Criteria for the responses to every row, each as a sentence."""
    rubric_weights: list[float] = setting([])
    """Weight of each of those criteria, negative for a fault; empty gives each the weight 1."""
    rubric_key: str | None = setting(None)
    """Column that holds further criteria for its own row."""
    instructions: str = setting("")
    """Text that is added to the judge's instructions, such as what counts as equal."""
    show_thinking: bool = setting(False)
    """Let the judge read the policy's thinking, and not only its answers and tool calls."""
    weight: float = setting(1.0)
    """Weight of the judge's score in the sum of rewards."""
    temperature: float | None = setting(0.0, at_least=0)
    """Temperature of the judge; null leaves it to the server."""
    max_tokens: int | None = setting(2048, at_least=1)
    """Maximum tokens in the judge's reply, with its thinking; null leaves it to the server."""
    extra_body: dict[str, Any] = setting({})
    """Further fields of each request, such as reasoning_effort or chat_template_kwargs."""
    structured_output: bool = setting(True)
    """Ask for replies that follow a JSON schema, if the server takes one."""
    on_unreadable: Literal["leave_out", "loss"] = setting("leave_out")
    """Whether an episode is left out or counts as a loss if its verdict stays unreadable."""
    requests: RequestConfig = section(RequestConfig)

    @property
    def is_on(self) -> bool:
        return bool(self.url)

    @property
    def has_rubric(self) -> bool:
        return bool(self.rubric or self.rubric_key)

    @property
    def chosen_mode(self) -> str:
        """The mode, with `auto` resolved."""
        if self.mode != "auto":
            return self.mode
        return "rubric" if self.has_rubric else "reference"

    @property
    def served(self) -> ServedConfig:
        """Its server in the form that the HTTP client takes."""
        return ServedConfig(self.url, self.model, self.api_key_env)
