"""What OpenAI's Responses API keeps between requests, so that a client can refer to it by id."""

import json
from typing import Any

from rollout.chat.interface import RefusedError

Item = dict[str, Any]


class StoredItems:
    """The items and responses of one episode."""

    def __init__(self) -> None:
        self.by_id: dict[tuple[str, str], list[Item]] = {}
        """What an id of the kind `item` or `response` stands for. The second is a whole history."""
        self._distinct: dict[int, Item] = {}

    def add(self, response_id: str, inputs: list[Item] | None, outputs: list[Item]) -> None:
        """Keep a response's items. Without its `inputs`, no later request can continue it."""
        self.by_id |= {("item", item["id"]): [item] for item in outputs}
        if inputs is not None:  # Most clients repeat their history, which is kept only once.
            shared = [self._distinct.setdefault(hash(json.dumps(item)), item) for item in inputs]
            self.by_id["response", response_id] = [*shared, *outputs]

    def items(self, kind: str, key: str) -> list[Item]:
        if (kind, key) not in self.by_id:
            raise RefusedError(
                f"This episode has stored no {kind} with the id {key!r:.60}. Send the whole "
                "history."
            )
        return self.by_id[kind, key]
