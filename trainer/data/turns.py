"""Tokenize a conversation for SFT. Each assistant turn is trained in the context in which the model would write it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from config.errors import UserError
from config.schema import MODEL
from rollout.batch import shared_length
from rollout.tokenizer import Messages
from trainer.data.encoding import REPLY_MARK, THINK_CLOSE, THINK_OPEN, PromptEncoder, without_thinking
from trainer.data.examples import Example
from trainer.data.images import PLACEHOLDER, StoredImage

Render = Callable[..., str]


class TrainedSpan(NamedTuple):
    """A token sequence of one or more turns, with a mask that is true on the tokens to train on."""

    token_ids: list[int]
    mask: list[bool]
    images: tuple[StoredImage, ...]


def is_trained(message: dict[str, Any]) -> bool:
    """Return whether SFT trains on a message. As in OpenAI's format, `"weight": 0` turns that off."""
    return message["role"] == "assistant" and message.get("weight") != 0


class TurnEncoder:
    """An encoder that finds the assistant's tokens in a conversation, under any chat template."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tokenizer = tokenizer = encoder.tokenizer
        if not tokenizer.stop_ids:
            raise UserError("The model has no end-of-sequence token to end a response with. Set one in its tokenizer.")
        eos = tokenizer.backend.eos_token_id
        self._default_end_token = tokenizer.stop_ids[0] if eos is None else eos

    def spans(self, example: Example) -> list[TrainedSpan]:
        """Return a conversation's training sequences.

        There is just one, unless the template rewrites earlier turns. A turn then starts a new sequence wherever its
        context does not extend the previous one.
        """
        spans: list[TrainedSpan] = []
        for number, message in enumerate(example.messages):
            if not is_trained(message):
                continue
            image_count = sum(earlier["content"].count(PLACEHOLDER) for earlier in example.messages[:number])
            images = example.images[:image_count]
            context, reply = self._turn(example._replace(images=images), number)
            extends_last_span = spans and context[: len(spans[-1].token_ids)] == spans[-1].token_ids
            mask = spans.pop().mask if extends_last_span else []
            mask += [False] * (len(context) - len(mask)) + [True] * len(reply)
            spans.append(TrainedSpan(context + reply, mask, images))
        return spans

    def _turn(self, example: Example, number: int) -> tuple[list[int], list[int]]:
        """Return the token ids of the context and of the reply for the assistant message at index `number`."""
        earlier, message = example.messages[:number], example.messages[number]
        if not self._encoder.uses_template(earlier):
            [context] = self._encoder.encode([example._replace(messages=earlier)])
            return context, [*self._tokenizer.encode_rendered([message["content"]])[0], self._default_end_token]
        render = functools.partial(self._encoder.render, location=example.location, **example.extra_info)
        messages = [*self._encoder.with_system_prompt(earlier), message]
        if not (texts := self._context_and_reply(render, messages)):
            raise UserError(
                f"{example.location}: the chat template does not write message {number + 1} as the continuation of its "
                f"own prompt, so the turn cannot be found. Set {MODEL}.custom_chat_template."
            )
        context, full = self._tokenizer.encode_rendered([texts[0], "".join(texts)])
        if full[: len(context)] == context:
            reply = full[len(context) :]
        else:  # A token spans the boundary, but in generation the model would see the context's own last token.
            [reply] = self._tokenizer.encode_rendered([texts[1]])
        context = self._encoder.with_image_tokens(context, example.images, example.location)
        return context, self._up_to_end_token(reply, "tool_calls" in message)

    def _context_and_reply(self, render: Render, messages: Messages) -> tuple[str, str] | None:
        """Split the template's text into the last message's context and its reply, or return None."""
        *earlier, message = messages
        prompt, full, content = render(earlier), render(messages, add_generation_prompt=False), message["content"]
        start = len(prompt) if full.startswith(prompt) else self._reply_start(render, messages, full)
        if start is None:
            return None
        context, reply = full[:start], full[start:]
        thinking, has_thinking, _ = content.rpartition(THINK_CLOSE)
        if not has_thinking or thinking.replace(THINK_OPEN, "").strip() in reply:
            return context, reply
        # The template drops the thinking even from the last turn, as DeepSeek-R1's does, though its model writes it.
        marked = render([*earlier, message | {"content": REPLY_MARK}], add_generation_prompt=False)
        before, has_mark, after = marked.rpartition(REPLY_MARK)
        if not has_mark or before != without_thinking(prompt):
            return None
        return before if THINK_OPEN in content else prompt, content + after

    def _reply_start(self, render: Render, messages: Messages, full: str) -> int | None:
        """Return where the last message's reply starts in a text that does not extend the generation prompt.

        The template may have rewritten earlier turns, or may open a reply in another way than it writes a finished one.
        So only what follows the previous message is compared.
        """
        *earlier, previous, message = messages
        earlier.append(previous | {"content": REPLY_MARK})
        texts = render(earlier), render([*earlier, message], add_generation_prompt=False)
        opening, turn = (text.rpartition(REPLY_MARK)[2] for text in texts)
        if not all(REPLY_MARK in text for text in texts) or not full.endswith(turn):
            return None
        header = next((text for text in (opening, without_thinking(opening)) if turn.startswith(text)), None)
        if header is None:
            ids = self._tokenizer.encode_rendered([opening, turn])
            header = self._tokenizer.backend.decode(ids[0][: shared_length(ids)])
        return len(full) - len(turn) + len(header) if header and turn.startswith(header) else None

    def _up_to_end_token(self, reply: list[int], calls_tool: bool) -> list[int]:
        """End the reply at its stop token, since the model does not generate what the template writes after that."""
        tokenizer = self._tokenizer
        stops, text_end = tokenizer.stop_ids, len(reply)
        while text_end and (reply[text_end - 1] in stops or not tokenizer.backend.decode(reply[text_end - 1]).strip()):
            text_end -= 1
        end = next((index for index in range(text_end, len(reply)) if reply[index] in stops), None)
        if end is not None:
            return reply[: end + 1]
        # Some templates have no end of turn, and the model stops by writing the next turn's first token.
        if following := tokenizer.next_turn_ids["tool" if calls_tool else "user"]:
            return [*reply, *following]
        return [*reply[:text_end], self._default_end_token]
