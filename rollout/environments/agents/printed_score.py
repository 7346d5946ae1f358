"""Read the score that a command prints, unless the model has written it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from config.schema import ROLLOUT
from rollout.chat.conversation import Conversation
from rollout.chat.interface import AgentFailedError, RefusedError

OBJECT_START = re.compile(r'\{\s*"')
REWARD_FIELDS = frozenset({"score", "turn_rewards"})


def printed_reward(line: str, conversation: Conversation, counts: bool) -> dict[str, Any] | None:
    """Give the turns their rewards from a command's last line, and return any final reward."""
    trace, result = conversation.trace, None
    with suppress(ValueError, RecursionError):
        result = json.loads(line)
    replies = [exchange["text"] for exchange in trace.exchanges]
    if not isinstance(result, dict) or REWARD_FIELDS.isdisjoint(result):
        is_python_dict = line.startswith("{'") and "'score'" in line
        if is_python_dict and counts and not any(line in reply for reply in replies):
            raise AgentFailedError(
                f"The agent's last line is not JSON: {line:.200}. Print it with json.dumps."
            )
        return None
    if any(_repeats(result, written) for reply in replies for written in _objects_in(reply)):
        trace.note(
            "The command's last line is a score that the model wrote, so it does not count. If the "
            "command gives that score itself, let it print another field with it."
        )
        trace.ends_with_echo = counts
        return None
    if not counts:
        trace.note(
            "The command prints a score, which does not count beside a named reward function. To "
            f"add the two, set {ROLLOUT}.agent.printed_score=true."
        )
        return None
    if "turn_rewards" in result:
        _reward_turns(conversation, result.pop("turn_rewards"))
    return result if "score" in result else None


def _reward_turns(conversation: Conversation, rewards: Any) -> None:
    replies = conversation.trace.replies
    if not isinstance(rewards, list) or len(rewards) != replies:
        raise AgentFailedError(
            f"turn_rewards must have a number for each of {replies} replies: {rewards!r:.100}"
        )
    try:
        for reply, reward in enumerate(rewards):
            conversation.add_reward(reward, reply)
    except RefusedError as error:
        raise AgentFailedError(f"turn_rewards: {error}") from None


def _repeats(printed: dict[str, Any], written: dict[str, Any]) -> bool:
    """Return whether a command may have got all that it printed by parsing the model's text."""
    rewards = REWARD_FIELDS.intersection(printed)
    return printed.keys() <= written.keys() and all(
        _value(printed[name]) == _value(written[name]) for name in rewards
    )


def _value(reward: Any) -> Any:
    """Return a reward as a parser with types would, for which 9, 9.0 and "9" are the same."""
    with suppress(TypeError, ValueError, OverflowError):
        return list(map(float, reward)) if isinstance(reward, list) else float(reward)
    return reward


def _objects_in(text: str) -> Iterator[dict[str, Any]]:
    """Yield a text's JSON objects that have a reward, also those in arguments or strings."""
    decoder = json.JSONDecoder()
    for spelling in {text, text.replace('\\"', '"'), text.replace("'", '"')}:
        for start in OBJECT_START.finditer(spelling):
            with suppress(ValueError, RecursionError):
                found, _ = decoder.raw_decode(spelling, start.start())
                if not REWARD_FIELDS.isdisjoint(found):
                    yield found
                for value in found.values():
                    if isinstance(value, str):
                        yield from _objects_in(value)
