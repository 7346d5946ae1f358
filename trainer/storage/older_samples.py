"""Turn the shortened groups that samples had before format 4 into records of episodes."""

import re
from typing import Any

Record = dict[str, Any]


def as_episodes(samples: Record) -> Record:
    episodes = [
        _episode(group, number, response) | {"sample": sample}
        for number, group in enumerate(samples["groups"])
        for sample, response in enumerate(group["responses"])
    ]
    return {"step": samples["step"], "episodes": episodes}


def _episode(group: Record, number: int, response: Record) -> Record:
    failure = response.get("failure") or {}
    episode = {f"reward/{name}": value for name, value in response["fields"].items()}
    return episode | {
        "kept": ["notable"],
        "group": group.get("group", number),
        "group_size": group["size"],
        "row": group.get("row"),
        "data_source": group.get("data_source"),
        "gts": group["ground_truth"],
        "input": group["prompt"],
        "output": response["text"],
        "score": response["score"],
        "reward": response["score"],
        "advantage": response["advantage"],
        "tokens": response["tokens"],
        "trained_tokens": response.get("trained_tokens"),
        "was_cut": response.get("was_cut"),
        "failure": failure.get("cause"),
        "failure_kind": failure.get("kind"),
        "exchanges": _exchanges(response.get("parts", [])),
    }


def _exchanges(parts: list[Record]) -> list[Record]:
    """Return an agent's parts as one conversation, in which a note is a message too."""
    exchanges: list[Record] = []
    messages: list[Record] = []
    kept = 0
    # Nothing that was given after the last reply is lost.
    closing = [{"kind": "model", "text": ""}] if parts and parts[-1]["kind"] != "model" else []
    for part in (*parts, *closing):
        label = part.get("label") or ""
        if part["kind"] != "model":
            role = "note" if part["kind"] == "note" else label or "user"
            messages.append({"role": role, "content": part["text"]})
            continue
        reward = re.search(r"reward (\S+)$", label)
        exchanges.append(
            {
                "parent": len(exchanges) - 1 if exchanges else None,
                "kept": kept,
                "messages": messages,
                "reply": {"role": "assistant", "content": part["text"]},
                "text": part["text"],
                "reward": float(reward[1]) if reward else None,
            }
        )
        kept, messages = kept + len(messages) + 1, []
    return exchanges
