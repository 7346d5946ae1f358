"""What OpenAI's Responses API keeps between requests, so that a client can refer to it by id."""

import json
from typing import Any

from rollout.chat.interface import RefusedError

Item = dict[str, Any]


class StoredItems:
    """The items and responses of one episode."""

    def __init__(self) -> None:
        self.outputs: dict[str, Item] = {}
        self._histories: dict[str, list[Item]] = {}
        self._distinct: dict[int, Item] = {}

    def add(self, response_id: str, inputs: list[Item] | None, outputs: list[Item]) -> None:
        """Keep a response's items. Without its `inputs`, no later request can continue it."""
        self.outputs |= {item["id"]: item for item in outputs}
        if inputs is not None:  # Most clients repeat their history, which is kept only once.
            shared = [self._distinct.setdefault(hash(json.dumps(item)), item) for item in inputs]
            self._histories[response_id] = [*shared, *outputs]

    def output(self, item_id: str) -> Item:
        if item_id not in self.outputs:
            raise RefusedError(
                f"This episode has no item with the id {item_id!r:.60}. Send the item itself."
            )
        return self.outputs[item_id]

    def history(self, response_id: str) -> list[Item]:
        if response_id not in self._histories:
            raise RefusedError(
                f"This episode has stored no response with the id {response_id!r:.60}. Send the "
                "whole history."
            )
        return self._histories[response_id]
