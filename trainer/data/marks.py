"""Read the marks with which a data set leaves an assistant's turn untrained."""

from typing import Any

from rollout.tokenizer import Messages
from trainer.data.messages import ROLES
from trainer.data.rows import BadRowError, Row, structured

TRAINED = (
    "weight",
    "loss",
    "loss_mask",
    "step_loss_mask",
    "loss_scale",
    "loss_weight",
    "train",
    "training",
    "trainable",
)
"""The fields of a message in which 0 or false leaves it untrained."""
UNTRAINED = ("masked",)
"""The fields in which 1 or true does."""
MARKS = TRAINED + UNTRAINED
MARK_COLUMNS = ("loss_mask", "message_loss_mask")
"""The columns that hold one mark for each message."""


def is_trained(message: dict[str, Any]) -> bool:
    """Return whether SFT trains on a message. One mark against that is enough."""
    return message["role"] == "assistant" and not is_marked_untrained(message)


def is_marked_untrained(fields: dict[str, Any]) -> bool:
    says_no = any(fields.get(name) == 0 for name in TRAINED)
    return says_no or any(fields.get(name) == 1 for name in UNTRAINED)


def check_marks(messages: Messages, stored: Any, column: str) -> None:
    """Raise for a mark that SFT cannot follow.

    `stored` is the column, whose contents still have parts.
    """
    for message in stored if isinstance(stored, list) else ():
        parts = message["content"] if isinstance(message.get("content"), list) else ()
        is_reply = ROLES.get(message["role"].strip().lower()) == "assistant"
        if is_reply and any(map(is_marked_untrained, parts)):
            raise BadRowError(
                column,
                "a part of a turn is marked as not to be trained. A turn is trained whole or not "
                "at all, so mark the message instead.",
            )
    for message in messages:
        for name in message.keys() & MARKS:
            if message["role"] == "assistant" and message[name] not in (0, 1):
                no, yes = (0, 1) if name in TRAINED else (1, 0)
                raise BadRowError(
                    column,
                    f"a turn's {name} must be {no}, to leave it untrained, or {yes}, not "
                    f"{message[name]!r:.20}.",
                )


def with_marks_of_columns(messages: Messages, row: Row) -> Messages:
    """Return the messages with the marks that the row has in a column of their own."""
    for column in MARK_COLUMNS:
        marks = structured(row.get(column), column)
        if marks is None:
            continue
        is_one_each = isinstance(marks, list) and len(marks) == len(messages)
        if not is_one_each or any(mark not in (0, 1) for mark in marks):
            raise BadRowError(
                column,
                f"it must hold a 0 or a 1 for each of the {len(messages)} messages. Mend it, or "
                "drop the column.",
            )
        pairs = zip(messages, marks, strict=True)
        messages = [message if mark else message | {"weight": 0} for message, mark in pairs]
    return messages
