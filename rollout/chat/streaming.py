"""Read a reply while it is sampled. What is passed on is never taken back.

Text is held back while it may still become a stop sequence, a tag or a whole character. At the
end, the rest is taken from the finished reply, so that a stream adds up to that reply.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from rollout.chat.draft import Draft
from rollout.chat.interface import Reply
from rollout.chat.log_probs import log_prob_entries
from rollout.chat.thinking import split_thinking
from rollout.chat.tool_formats import CALL_MARK
from rollout.engines.stop_texts import PART_OF_A_CHARACTER


class Delta(NamedTuple):
    """A new piece of a reply. Thinking comes before text, and text before calls, each one whole."""

    kind: Literal["thinking", "text", "call", "log_probs"]
    value: Any
    number: int = 0
    """How many calls precede this one, if it is a call."""


def parts_of(reply: Reply) -> Iterator[Delta]:
    """Yield a finished reply's thinking, text and calls. Without calls it has a text, if empty."""
    message, calls = reply.message, reply.message.get("tool_calls", ())
    if thinking := message.get("reasoning_content"):
        yield Delta("thinking", thinking)
    if message["content"] or not calls:
        yield Delta("text", message["content"])
    yield from (Delta("call", call, number) for number, call in enumerate(calls))


class _GrowingText:
    """Text that is decoded piece by piece. A token's text may depend on the token before it."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.text, self._decode = "", decode
        self._last: list[int] = []

    def next_piece(self, ids: list[int]) -> str:
        return self._decode([*self._last, *ids])[len(self._decode(self._last)) :]

    def add(self, ids: list[int], piece: str) -> None:
        self.text += piece
        self._last = ids if piece else [*self._last, *ids]


class ReplyStream:
    """The pieces of one draft."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._reader, self._chat = draft, draft.reader, draft.reader.chat
        tokenizer = draft.reader.tokenizer
        self._raw = _GrowingText(tokenizer.backend.decode)
        self._visible = _GrowingText(lambda ids: tokenizer.decode([ids])[0])
        self._stop_beginnings = tuple(
            stop[:end] for stop in self._chat.stop for end in range(1, len(stop))
        )
        self._settled = self._thinking = self._text = self._calls = self._parsed = 0
        """How many tokens, characters and calls have been dealt with."""

    def changes(self) -> list[Delta]:
        """Return what has become certain since the last call."""
        part = self._draft.part(self._settled)
        if not (part.token_ids and self._settle(part.token_ids)):
            return []
        thinking, answer = split_thinking(self._visible.text, self._reader.is_open, is_whole=False)
        mark = CALL_MARK.search(answer, partial=True) if self._chat.tools else None
        calls = self._closed_calls() if mark and not mark.partial else []
        text = answer[: mark.start()] if mark else answer
        deltas = list(self._new(thinking or "", text.rstrip(), calls))
        if self._chat.top_log_probs is not None:
            entries = log_prob_entries(self._reader.tokenizer, part, self._chat.top_log_probs)
            deltas.insert(0, Delta("log_probs", entries))
        if deltas:
            # If the client leaves now, these are the tokens that are recorded.
            self._draft.shown = self._settled
        return deltas

    def rest(self, reply: Reply) -> Iterator[Delta]:
        """Yield what the finished reply has beyond the changes so far."""
        message, calls = reply.message, reply.message.get("tool_calls", [])
        if log_probs := reply.log_probs[self._settled :]:
            yield Delta("log_probs", log_probs)
        yield from self._new(message.get("reasoning_content", ""), message["content"], calls)
        if not (message["content"] or calls):
            yield Delta("text", "")

    def _settle(self, ids: list[int]) -> bool:
        """Add these tokens to the text, unless they end inside a character or may hold a stop."""
        piece = self._raw.next_piece(ids)
        is_unfinished = piece.endswith((PART_OF_A_CHARACTER, *self._stop_beginnings))
        if is_unfinished or any(stop in piece for stop in self._chat.stop):
            return False
        self._raw.add(ids, piece)
        self._visible.add(ids, self._visible.next_piece(ids))
        self._settled += len(ids)
        return True

    def _closed_calls(self) -> list[dict[str, Any]]:
        """Return the calls up to the last tag, if that is new. A malformed one stays text."""
        end = max((mark.end() for mark in CALL_MARK.finditer(self._raw.text)), default=0)
        if end <= self._parsed:
            return []
        self._parsed = end
        return self._reader.call_messages(self._reader.calls(self._raw.text[:end]))

    def _new(self, thinking: str, text: str, calls: list[dict[str, Any]]) -> Iterator[Delta]:
        if new := thinking[self._thinking :]:
            self._thinking = len(thinking)
            yield Delta("thinking", new)
        if new := text[self._text :]:
            self._text = len(text)
            yield Delta("text", new)
        for call in calls[self._calls :]:
            yield Delta("call", call, self._calls)
            self._calls += 1
