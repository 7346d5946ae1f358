"""Turn episodes into rows for SFT, and into preference pairs."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.monitoring.episodes.fields import Record

ORIGIN = ("step", "environment", "data_source", "row", "group")
Message = dict[str, Any]


def sft_rows(episodes: Iterable[Record]) -> Iterator[Record]:
    """Yield the conversation of each episode that the model has finished."""
    for episode in filter(_is_finished, episodes):
        yield {name: episode[name] for name in ("messages", "tools", "reward", *ORIGIN)}


def preference_rows(episodes: Iterable[Record], min_reward: float) -> Iterator[Record]:
    """Yield a pair for each group of one step that has a better and a worse reply to one prompt."""
    groups = defaultdict(list)
    for episode in filter(_has_reply, episodes):
        groups[episode["environment"], episode["group"]].append(episode)
    for group in groups.values():
        best_first = sorted(group, key=lambda episode: -episode["reward"])
        good = [one for one in best_first if _is_finished(one) and one["reward"] >= min_reward]
        pairs = itertools.starmap(_pair, itertools.product(good, reversed(best_first)))
        yield from itertools.islice(filter(None, pairs), 1)


def _pair(chosen: Record, rejected: Record) -> Record | None:
    """Return two episodes as a pair, if they part at a reply that the model wrote."""
    if chosen["reward"] <= rejected["reward"] or chosen["tools"] != rejected["tools"]:
        return None
    turns = enumerate(zip(chosen["messages"], rejected["messages"], strict=False))
    shared = next((index for index, (one, other) in turns if _said(one) != _said(other)), 0)
    if not (shared and all(_is_written(one["messages"][shared]) for one in (chosen, rejected))):
        return None
    return {name: chosen[name] for name in ("tools", *ORIGIN)} | {
        "prompt": chosen["messages"][:shared],
        "chosen": chosen["messages"][shared:],
        "rejected": rejected["messages"][shared:],
        "chosen_reward": chosen["reward"],
        "rejected_reward": rejected["reward"],
    }


def _is_finished(episode: Record) -> bool:
    # A reply that was cut would teach the model to stop in the middle.
    is_cut = episode["was_cut"] or any(
        exchange.get("finish") in ("length", "max_tokens") for exchange in episode["exchanges"][-1:]
    )
    return _has_reply(episode) and not is_cut and not episode["failure_kind"]


def _has_reply(episode: Record) -> bool:
    messages = episode["messages"]
    return episode["reward"] is not None and len(messages) > 1 and _is_written(messages[-1])


def _is_written(message: Message) -> bool:
    """Return whether a message is a reply of the model's own, and is not empty."""
    role, *parts = _said(message)
    return role == "assistant" and message.get("weight") != 0 and any(parts)


def _said(message: Message) -> tuple[Any, ...]:
    """Return what a template keeps of a message. The ids of tool calls differ by chance."""
    texts = ((message.get(name) or "").strip() for name in ("content", "reasoning_content"))
    calls = [call.get("function") for call in message.get("tool_calls") or ()]
    return message["role"], *texts, calls
