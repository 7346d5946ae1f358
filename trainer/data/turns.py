"""Tokenize a conversation for SFT.

Each assistant turn is trained in the context in which the model would write it.

To render that context for every turn would take quadratic time. So what a turn changes is found in
a short excerpt, and the sum of such changes is compared with one rendering of the whole.
"""

import functools
import itertools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from config.errors import UserError
from config.schema import MODEL
from rollout.batch import shared_length
from rollout.tokenizer import Messages
from trainer.data.encoding import (
    REPLY_MARK,
    THINK_CLOSE,
    THINK_OPEN,
    PromptEncoder,
    without_thinking,
)
from trainer.data.examples import Example
from trainer.data.images import PLACEHOLDER, StoredImage
from trainer.data.marks import is_trained
from trainer.data.messages import excerpt

Render = Callable[..., str]
# Up to this many turns, excerpts save nothing.
FEW_TURNS = 4
CHARACTERS_OF_CONTEXT = 256


class TrainedSpan(NamedTuple):
    """A token sequence of one or more turns, with a mask that is true on the tokens to train on."""

    token_ids: list[int]
    mask: list[bool]
    images: tuple[StoredImage, ...]


class Tokens(NamedTuple):
    """The token ids that a turn is given, and those on which it is trained."""

    context: list[int]
    reply: list[int]


class _Change(NamedTuple):
    """The tokens that a turn takes off the end of the sequence, and those that it adds."""

    removed: list[int]
    context: list[int]
    reply: list[int]


class _Turn(NamedTuple):
    """The index of a trained message, and the images that come before it."""

    number: int
    images: tuple[StoredImage, ...]


class TurnEncoder:
    """An encoder that finds the assistant's tokens in a conversation, under any chat template."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        if not tokenizer.stop_ids:
            raise UserError(
                "The model has no end-of-sequence token to end a response with. Set one in its "
                "tokenizer."
            )
        eos = tokenizer.backend.eos_token_id
        self.default_end_token = tokenizer.stop_ids[0] if eos is None else eos

    def spans(self, example: Example) -> list[TrainedSpan]:
        """Return a conversation's training sequences.

        There is just one, unless the template rewrites earlier turns. A turn then starts a new
        sequence wherever its context does not extend the previous one.
        """
        turns, spans = _trained_turns(example), list[TrainedSpan]()
        changes = zip(turns, self._changes(example, turns), strict=True)
        for are_foreseen, run in itertools.groupby(changes, lambda pair: bool(pair[1])):
            if are_foreseen:
                self._add_run(spans, example, [(turn, change) for turn, change in run if change])
            else:
                for turn, _ in run:
                    _add_turn(spans, turn, self._tokens(example, turn))
        return spans

    def spans_as_written(self, example: Example) -> list[TrainedSpan]:
        """Return the `spans`, but train the last turn on all that the template writes for it.

        That is often a newline after the end token, which TRL counts in a reply's log-prob.
        """
        *earlier, last = _trained_turns(example)
        before = example._replace(messages=example.messages[: last.number])
        spans = self.spans(before) if earlier else []
        context, reply = self._split(*self._texts(example, example.messages[: last.number + 1]))
        context = self._encoder.with_image_tokens(context, last.images, example.location)
        _add_turn(spans, last, Tokens(context, reply))
        return spans

    def longest_span(self, example: Example, limit: int) -> int:
        """Return the length of the longest sequence, or of the last if that is over the limit."""
        turns = _trained_turns(example)
        last = sum(map(len, self._tokens(example, turns[-1]))) if len(turns) > FEW_TURNS else 0
        return last if last > limit else max(len(span.mask) for span in self.spans(example))

    def _changes(self, example: Example, turns: list[_Turn]) -> list[_Change | None]:
        """Return what each turn changes, or None where an excerpt cannot tell."""
        if len(turns) <= FEW_TURNS:
            return [None] * len(turns)
        found = [None, *(self._change(example, *pair) for pair in itertools.pairwise(turns))]
        # After a chain of tool calls, a template rewrites more turns than an excerpt holds.
        return [
            None if change and change.removed and not (before and before.removed) else change
            for before, change in itertools.pairwise([None, *found])
        ]

    def _add_run(
        self, spans: list[TrainedSpan], example: Example, run: list[tuple[_Turn, _Change]]
    ) -> None:
        """Add turns whose changes are foreseen. Only the last is rendered with all its context.

        If that gives other tokens than the changes do, the halves of the run are tried apart.
        """
        last, last_change = run[-1]
        context, reply = self._tokens(example, last)
        changed = _changed(spans[-1], run)
        if changed and changed[-1].token_ids == context + reply and reply == last_change.reply:
            spans[-1:] = changed
        elif len(run) == 1:
            _add_turn(spans, last, Tokens(context, reply))
        else:
            self._add_run(spans, example, run[: len(run) // 2])
            self._add_run(spans, example, run[len(run) // 2 :])

    def _change(self, example: Example, previous: _Turn, turn: _Turn) -> _Change | None:
        """Return what a turn changes in an excerpt, if it changes only the sequence's end."""
        earlier = excerpt(example.messages, previous.number, previous.number + 1)
        later = excerpt(example.messages, previous.number, turn.number + 1)
        if not self._encoder.uses_template(earlier[:-1]):
            return None
        with suppress(UserError):  # If the whole conversation fails too, that is reported.
            before, after = self._texts(example, earlier), self._texts(example, later)
            # The system message and the tools may be long, and are not tokenized for every turn.
            cut = max(0, len(before[0]) - CHARACTERS_OF_CONTEXT)
            known = list(itertools.chain(*self._tokenized(before[0][cut:], before[1], earlier[-1])))
            context, reply = self._tokenized(after[0][cut:], after[1], later[-1])
            if before[0][:cut] == after[0][:cut]:
                kept, images = shared_length([known, context]), turn.images[len(previous.images) :]
                added = self._encoder.with_image_tokens(context[kept:], images, example.location)
                return _Change(known[kept:], added, reply)
        return None

    def _tokens(self, example: Example, turn: _Turn) -> Tokens:
        """Return the token ids of a turn's whole context, and of its reply."""
        *earlier, message = messages = example.messages[: turn.number + 1]
        if not self._encoder.uses_template(earlier):
            prompt = example._replace(messages=earlier, images=turn.images)
            [context] = self._encoder.encode([prompt])
            [reply] = self._tokenizer.encode_rendered([message["content"]])
            return Tokens(context, [*reply, self.default_end_token])
        context, reply = self._tokenized(*self._texts(example, messages), message)
        return Tokens(
            self._encoder.with_image_tokens(context, turn.images, example.location), reply
        )

    def _texts(self, example: Example, messages: Messages) -> tuple[str, str]:
        """Return the text of the last message's context, and of its reply."""
        render = functools.partial(
            self._encoder.render, location=example.location, **example.extra_info
        )
        texts = self._context_and_reply(render, self._encoder.with_system_prompt(messages))
        if not texts:
            raise UserError(
                f"{example.location}: the chat template does not write message {len(messages)} as "
                "the continuation of its own prompt, so the turn cannot be found. Set "
                f"{MODEL}.custom_chat_template."
            )
        return texts

    def _tokenized(self, context_text: str, reply_text: str, message: dict[str, Any]) -> Tokens:
        context, reply = self._split(context_text, reply_text)
        return Tokens(context, self._up_to_end_token(reply, "tool_calls" in message))

    def _split(self, context_text: str, reply_text: str) -> Tokens:
        context, full = self._tokenizer.encode_rendered([context_text, context_text + reply_text])
        if full[: len(context)] == context:
            reply = full[len(context) :]
        else:
            # A token spans the boundary, but in generation the model would see the context's own
            # last token.
            [reply] = self._tokenizer.encode_rendered([reply_text])
        return Tokens(context, reply)

    def _context_and_reply(self, render: Render, messages: Messages) -> tuple[str, str] | None:
        """Split the template's text into the last message's context and reply, if possible."""
        *earlier, message = messages
        prompt = render(earlier)
        full = render(messages, add_generation_prompt=False)
        content = message["content"]
        start = (
            len(prompt) if full.startswith(prompt) else self._reply_start(render, messages, full)
        )
        if start is None:
            return None
        context, reply = full[:start], full[start:]
        thinking, has_thinking, _ = content.rpartition(THINK_CLOSE)
        if not has_thinking or thinking.replace(THINK_OPEN, "").strip() in reply:
            return context, reply
        # The template drops the thinking even from the last turn, as DeepSeek-R1's does, though its
        # model writes it.
        marked = render([*earlier, message | {"content": REPLY_MARK}], add_generation_prompt=False)
        before, has_mark, after = marked.rpartition(REPLY_MARK)
        if not has_mark or before != without_thinking(prompt):
            return None
        return before if THINK_OPEN in content else prompt, content + after

    def _reply_start(self, render: Render, messages: Messages, full: str) -> int | None:
        """Return where the last reply starts in a text that does not extend its prompt.

        The template may have rewritten earlier turns, or may open a reply in another way than it
        writes a finished one. So only what follows the previous message is compared.
        """
        *earlier, previous, message = messages
        earlier.append(previous | {"content": REPLY_MARK})
        texts = render(earlier), render([*earlier, message], add_generation_prompt=False)
        opening, turn = (text.rpartition(REPLY_MARK)[2] for text in texts)
        if not all(REPLY_MARK in text for text in texts) or not full.endswith(turn):
            return None
        header = next(filter(turn.startswith, (opening, without_thinking(opening))), None)
        if header is None:
            ids = self._tokenizer.encode_rendered([opening, turn])
            header = self._tokenizer.backend.decode(ids[0][: shared_length(ids)])
        return len(full) - len(turn) + len(header) if header and turn.startswith(header) else None

    def _up_to_end_token(self, reply: list[int], calls_tool: bool) -> list[int]:
        """End the reply at its stop token, since the model generates nothing after that."""
        tokenizer = self._tokenizer
        stops = tokenizer.stop_ids

        def is_text(token: int) -> bool:
            return token not in stops and bool(tokenizer.backend.decode(token).strip())

        text_end = len(reply)
        while text_end and not is_text(reply[text_end - 1]):
            text_end -= 1
        end = next((index for index in range(text_end, len(reply)) if reply[index] in stops), None)
        if end is not None:
            return reply[: end + 1]
        # Some templates have no end of turn, and the model stops by writing the next turn's first
        # token.
        if following := tokenizer.next_turn_ids["tool" if calls_tool else "user"]:
            return [*reply, *following]
        return [*reply[:text_end], self.default_end_token]


def _trained_turns(example: Example) -> list[_Turn]:
    turns, image_count = [], 0
    for number, message in enumerate(example.messages):
        if is_trained(message):
            turns.append(_Turn(number, example.images[:image_count]))
        image_count += message["content"].count(PLACEHOLDER)
    return turns


def _changed(span: TrainedSpan, run: list[tuple[_Turn, _Change]]) -> list[TrainedSpan] | None:
    """Return the spans that the changes make of this one, or None if they do not fit it."""
    spans = [TrainedSpan(list(span.token_ids), list(span.mask), span.images)]
    for turn, (removed, context, reply) in run:
        if not removed:
            ids, mask, _ = spans.pop()
        elif spans[-1].token_ids[-len(removed) :] == removed:
            ids = spans[-1].token_ids[: -len(removed)]
            mask = [False] * len(ids)
        else:
            return None
        ids += context + reply
        mask += [False] * len(context) + [True] * len(reply)
        spans.append(TrainedSpan(ids, mask, turn.images))
    return spans


def _add_turn(spans: list[TrainedSpan], turn: _Turn, tokens: Tokens) -> None:
    """Extend the last span by a turn, or begin a new one if the turn's context does not hold it."""
    context, reply = tokens
    extends_last_span = spans and context[: len(spans[-1].token_ids)] == spans[-1].token_ids
    mask = spans.pop().mask if extends_last_span else []
    mask += [False] * (len(context) - len(mask)) + [True] * len(reply)
    spans.append(TrainedSpan(context + reply, mask, turn.images))
