"""Divide a step's episodes into an outline, which the page searches, and their large details."""

from typing import Any

from rollout.chat.request import text_of

Episode = dict[str, Any]
SPLITS = ("train", "validation")
OF_GROUP = ("step", "group", "row", "environment", "data_source", "group_size", "gts", "kept")
OF_EPISODE = (
    *("reward", "advantage", "terms", "fields", "failure", "failure_kind"),
    *("tokens", "trained_tokens", "was_cut"),
)
DETAILS = ("messages", "tools", "exchanges", "segments")


def outline_of(episodes: list[Episode]) -> list[dict[str, Any]]:
    """Return the groups of a step. Each episode has its `index` among the step's details."""
    groups: dict[Any, dict[str, Any]] = {}
    for index, episode in enumerate(episodes):
        key = (episode["group"], episode["environment"], episode["row"])
        if key not in groups:
            facts = {name: episode[name] for name in OF_GROUP}
            groups[key] = facts | {"prompt": _question(episode), "episodes": []}
        own = {name: episode[name] for name in OF_EPISODE}
        groups[key]["episodes"].append(own | {"index": index, "text": _written(episode)})
    return list(groups.values())


def details_of(episodes: list[Episode]) -> list[dict[str, Any]]:
    """Return the requests and the tokens of each episode."""
    return [{name: episode[name] for name in DETAILS} for episode in episodes]


def _question(episode: Episode) -> str:
    """Return the user's last message in the first request."""
    first_request = next(iter(episode["exchanges"]), episode)["messages"]
    asked = [text_of(message) for message in first_request if message["role"] == "user"]
    return asked[-1] if asked else episode["input"]


def _written(episode: Episode) -> str:
    """Return what the model has written, on every branch, and nothing that a tool has."""
    replies = [exchange.get("text") or "" for exchange in episode["exchanges"]]
    return "\n".join(replies) if replies else episode["output"]
