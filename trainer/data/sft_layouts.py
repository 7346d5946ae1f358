"""Translate the usual layouts of SFT rows into messages: ShareGPT's, Alpaca's and TRL's."""

import json
import re
from typing import Any

from trainer.data.messages import ROLES, holds_messages, read_messages
from trainer.data.rows import BadRowError, Row, TypedRow, WrittenFloat, parse_stored, structured

CONVERSATION_COLUMNS = ("conversations", "prompt", "completion")
LAYOUT_COLUMNS = (*CONVERSATION_COLUMNS, "instruction", "input", "output", "history")
ASSISTANT = "|".join(name for name, role in ROLES.items() if role == "assistant")
ASSISTANTS_ROLE = re.compile(rf"""["']role["']\s*:\s*["']({ASSISTANT})["']""", re.IGNORECASE)


def messages_in_known_layout(row: Row, template: str | None) -> tuple[str, list[Any]] | None:
    """Return the column to name in errors and the messages, if the row has one of the layouts."""
    if row.get("conversations") is not None:
        turns = structured(row["conversations"], "conversations")
        if not isinstance(turns, list):
            raise BadRowError("conversations", f"it must be a list of turns, not {turns!r:.60}.")
        return "conversations", list(map(from_sharegpt, turns))
    if "instruction" in row and "output" in row:
        return "output", [*alpaca_prompt(row, template), *as_reply(row["output"], "output", row)]
    if "prompt" in row and "completion" in row:
        # Only the completion is trained, even if the prompt has replies of its own.
        asked = read_messages(row["prompt"], "prompt", template)
        untrained = [
            message | {"weight": 0} if message["role"] == "assistant" else message
            for message in asked
        ]
        return "completion", [*untrained, *as_reply(row["completion"], "completion", row)]
    return None


def alpaca_prompt(row: Row, template: str | None) -> list[Any]:
    """Return the messages of a row's history, instruction and input."""
    parts = (as_text(row.get(name), name, row) for name in ("instruction", "input"))
    question = "\n\n".join(filter(None, parts))
    history = structured(row.get("history"), "history") or []
    pairs = history if isinstance(history, list) else [None]
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRowError(
            "history", "it must be a list of pairs, each of an instruction and its output."
        )
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    asked = read_messages(question, "instruction", template)
    return [*earlier, *asked]


def as_reply(value: Any, column: str, row: Row) -> list[Any]:
    """Return the messages of a response, which may be text, a number or messages."""
    # A response may itself be JSON about roles, so stored messages must have the assistant's.
    if isinstance(value, str) and ASSISTANTS_ROLE.search(value) and holds_messages(value):
        return read_messages(value, column)
    if isinstance(value, list):
        return value
    return [{"role": "assistant", "content": as_text(value, column, row)}]


def as_text(value: Any, column: str, row: Row) -> Any:
    """Return a number or a truth value as its file has it."""
    if value is None or value != value:  # pandas fills gaps with NaN.
        return ""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, float) and value.is_integer() and isinstance(row, TypedRow):
        raise BadRowError(
            column,
            f"its type is float, so {value} may have been written as {int(value)}. Store the "
            "column as text.",
        )
    return json.dumps(value) if isinstance(value, int | float) else value


def from_sharegpt(turn: Any) -> Any:
    """Return a turn of ShareGPT as a message, and anything else as it is."""
    if not isinstance(turn, dict) or "from" not in turn:
        return turn
    others = {name: value for name, value in turn.items() if name not in ("from", "value")}
    if turn["from"] != "function_call":
        return others | {"role": turn["from"], "content": turn.get("value")}
    calls = parse_stored(str(turn.get("value")), "conversations")
    functions = calls if isinstance(calls, list) else [calls]
    return others | {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": one} for one in functions],
    }
