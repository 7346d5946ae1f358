"""Find the requests whose newest tokens complete one of their stop texts."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

Decode = Callable[[list[int]], str]
PART_OF_A_CHARACTER = "\ufffd"


@dataclass(slots=True)
class _Watch:
    texts: tuple[str, ...]
    last_characters: set[str]
    window: int
    """How many tokens are enough to hold any of the texts."""
    earlier: list[int]
    """The last tokens from before the request entered the engine."""
    seen: int = 0


class StopTexts:
    """The stop texts of the requests in an engine.

    Only a token that could end one leads to any decoding.
    """

    def __init__(self, decode: Decode) -> None:
        self.watched: dict[int, _Watch] = {}
        self._decode = decode
        # A tokenizer may strip the space from the start of a text, so the token is decoded twice in
        # a row.
        self._characters = functools.cache(lambda token: decode([token, token]))

    def watch(self, request_id: int, texts: tuple[str, ...], earlier: list[int]) -> None:
        """Begin to watch a request that enters the engine with these `earlier` tokens."""
        window = max(len(text.encode()) for text in texts) + 1  # A token has a byte or more.
        last_characters = {text[-1:] for text in texts}
        if not all(map(str.isascii, last_characters)):
            # A token may hold only some of the bytes of such a character.
            last_characters.add(PART_OF_A_CHARACTER)
        self.watched[request_id] = _Watch(texts, last_characters, window, earlier[-window:])

    def is_complete(self, request_id: int, token_ids: list[int]) -> bool:
        """Return whether a request must stop, given all tokens that it has."""
        watch = self.watched[request_id]
        new, watch.seen = token_ids[watch.seen :], len(token_ids)
        if all(watch.last_characters.isdisjoint(self._characters(token)) for token in new):
            return False
        count = watch.window + len(new) - 1
        ending = self._decode([*watch.earlier, *token_ids[-count:]][-count:])
        return any(text in ending for text in watch.texts)
