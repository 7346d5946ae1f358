"""The record of what an episode did, apart from its tokens."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from rollout.batch import Batch, objects
from rollout.tokenizer import Tokenizer

FAULTS = ("malformed", "unknown", "exception", "timeout")
"""The ways in which a tool call can fail."""


@dataclass
class Trace:
    """What the driver learns of an agent's episode. It holds only values that JSON has."""

    replies: int = 0
    """The number of assistant turns."""
    inputs: int = 0
    """The number of tool or user turns."""
    tool_rewards: list[float] = field(default_factory=list)
    """The reward of each tool call."""
    faults: Counter[str] = field(default_factory=Counter)
    """The number of failed tool calls, by their entry in `FAULTS`."""
    reward: Any = None
    """What the agent returned."""
    turn_rewards: list[float] = field(default_factory=list)
    """The rewards that the agent gave to single turns."""
    rewards_turns: bool = False
    """Whether those can stand in for a final reward, even if there are none."""
    messages: list[dict[str, Any]] = field(default_factory=list)
    """The messages of the last reply's context, without those of the row unless `is_restarted`."""
    written_text: str | None = None
    """The response as it was sampled, if the chat template has rewritten its earlier turns."""
    sampled: list[int] = field(default_factory=list)
    """The indices of the `messages` that the model wrote."""
    opening: str | None = None
    """The tags with which the chat template began the last reply, such as an opening <think>."""
    is_restarted: bool = False
    branches: list[dict[str, Any]] = field(default_factory=list)
    """For each `request` that began a branch: its `cause`, its `tokens`, and those `shared`."""
    exchanges: list[dict[str, Any]] = field(default_factory=list)
    """Each request with its reply, in the order in which the replies ended."""
    counts: Counter[str] = field(default_factory=Counter)
    """How often something has happened, by the name of the metric that sums it over a step."""
    refusals: int = 0
    ended_at_limit: bool = False
    """Whether the agent's last request found the episode or its context full."""
    left_unfinished: bool = False
    """Whether it ended before its environment said that it was done."""
    ends_with_echo: bool = False
    """Whether a command's last line would have been its reward, had the model not written it."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told, once in a run."""
    extra_fields: dict[str, Any] = field(default_factory=dict)
    """What the tools have stored in `agent_data.extra_fields`."""
    failure: str | None = None
    """Why the agent failed, if it did."""
    is_outage: bool = False
    """Whether that failure is one that the policy cannot have caused."""
    waited_s: float = 0
    """The time that the episode spent outside the engine: in tools, and in the agent's own code."""

    @property
    def turns(self) -> int:
        """The number of turns as verl counts them, which includes the prompt."""
        return 1 + self.replies + self.inputs

    def note_failure(self, cause: str) -> None:
        """Fail the episode, unless it has failed already."""
        self.failure = self.failure or cause

    def note_outage(self, cause: str) -> None:
        """Fail the episode for a reason beyond the policy, whatever the agent does afterwards."""
        if not self.is_outage:
            self.failure, self.is_outage = cause, True

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


def with_texts(batch: Batch, tokenizer: Tokenizer) -> Batch:
    """Return the batch with the text of each response, which is what a reward function reads."""
    texts = tokenizer.decode(batch.final_responses())
    if batch.traces is not None:
        texts = [
            (trace and trace.written_text) or text
            for trace, text in zip(batch.traces, texts, strict=True)
        ]
    return batch.with_columns(texts=objects(texts))
