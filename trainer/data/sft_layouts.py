"""Translate the usual layouts of SFT rows into messages: ShareGPT, Alpaca, and TRL's prompt and completion."""

from typing import Any

from trainer.data.messages import STORED_MESSAGES, read_messages
from trainer.data.rows import BadRowError, Row, parse_stored, structured


def messages_in_known_layout(row: Row, template: str | None) -> tuple[str, list[Any]] | None:
    """Return the column to name in errors and the row's messages, or None if the row has none of these layouts."""
    if row.get("conversations") is not None:
        turns = structured(row["conversations"], "conversations", row)
        if not isinstance(turns, list):
            raise BadRowError("conversations", f"it must be a list of turns, not {turns!r:.60}.")
        return "conversations", list(map(_from_sharegpt, turns))
    if "instruction" in row and "output" in row:
        question = "\n\n".join(filter(None, (_text(row.get(name)) for name in ("instruction", "input"))))
        history = structured(row.get("history"), "history", row) or []
        if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
            raise BadRowError("history", "it must be a list of pairs, each of an instruction and its output.")
        earlier = [
            {"role": role, "content": text}
            for pair in history
            for role, text in zip(("user", "assistant"), pair, strict=True)
        ]
        asked = read_messages(question, "instruction", row, template)
        return "output", [*earlier, *asked, {"role": "assistant", "content": _text(row["output"])}]
    if "prompt" in row and "completion" in row:
        # Only the completion is trained, even if the prompt has replies of its own.
        asked = read_messages(row["prompt"], "prompt", row, template)
        untrained = [message | {"weight": 0} if message["role"] == "assistant" else message for message in asked]
        completion = row["completion"]
        if isinstance(completion, str) and STORED_MESSAGES.match(completion):
            completion = parse_stored(completion, "completion")
        reply = completion if isinstance(completion, list) else [{"role": "assistant", "content": _text(completion)}]
        return "completion", [*untrained, *reply]
    return None


def _text(value: Any) -> Any:
    if value is None or value != value:  # pandas fills gaps with NaN.
        return ""
    return str(value) if isinstance(value, int | float) else value


def _from_sharegpt(turn: Any) -> Any:
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    others = {name: value for name, value in turn.items() if name not in ("from", "value")}
    if turn["from"] != "function_call":
        return others | {"role": turn["from"], "content": turn.get("value")}
    calls = parse_stored(str(turn.get("value")), "conversations")
    functions = calls if isinstance(calls, list) else [calls]
    return others | {"role": "assistant", "tool_calls": [{"type": "function", "function": one} for one in functions]}
