"""Tokenize a conversation for SFT. Each assistant turn is trained in the context in which the model would write it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from config.errors import UserError
from config.schema import MODEL
from rollout.tokenizer import Messages
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.images import PLACEHOLDER, StoredImage

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
DUMMY_REPLY = "REPLY"


class TrainedSpan(NamedTuple):
    """A token sequence of one or more turns, with a mask that is true on the tokens to train on."""

    token_ids: list[int]
    mask: list[bool]
    images: tuple[StoredImage, ...]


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
            if message["role"] != "assistant":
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
        if not (texts := _context_and_reply(render, [*self._encoder.with_system_prompt(earlier), message])):
            raise UserError(
                f"{example.location}: the chat template does not write message {number + 1} as the continuation of its "
                f"own prompt, so the turn cannot be found. Set {MODEL}.custom_chat_template."
            )
        context, full = self._tokenizer.encode_rendered([texts[0], "".join(texts)])
        if full[: len(context)] == context:
            reply = full[len(context) :]
        else:  # A token spans the boundary, but in generation the model would see the context's own last token.
            [reply] = self._tokenizer.encode_rendered([texts[1]])
        return self._encoder.with_image_tokens(context, example.images, example.location), self._up_to_end_token(reply)

    def _up_to_end_token(self, reply: list[int]) -> list[int]:
        """End the reply at its stop token, since the model does not generate what the template writes after that."""
        stops, backend = self._tokenizer.stop_ids, self._tokenizer.backend
        text_end = len(reply)
        while text_end and (reply[text_end - 1] in stops or not backend.decode(reply[text_end - 1]).strip()):
            text_end -= 1
        end = next((index for index in range(text_end, len(reply)) if reply[index] in stops), None)
        return [*reply[:text_end], self._default_end_token] if end is None else reply[: end + 1]


def _context_and_reply(render: Callable[..., str], messages: Messages) -> tuple[str, str] | None:
    """Split the template's text into the last message's context and its reply. Return None if that is impossible."""
    *earlier, message = messages
    context, full, content = render(earlier), render(messages, add_generation_prompt=False), message["content"]
    # Some templates open the thinking in their prompt, and leave it out of a finished turn.
    header = context.rpartition(THINK_OPEN)[0] if context.rstrip().endswith(THINK_OPEN) else context
    for start in (context, header):
        if full.startswith(start) and (THINK_CLOSE not in content or THINK_CLOSE in full[len(start) :]):
            return start, full[len(start) :]
    # The template changes the reply's text, so a dummy reply shows what it writes after one.
    with_dummy = render([*earlier, {"role": "assistant", "content": DUMMY_REPLY}], add_generation_prompt=False)
    if message.get("tool_calls") or DUMMY_REPLY not in with_dummy:
        return None
    starts_inside_thinking = THINK_CLOSE in content and THINK_OPEN not in content
    return (context if starts_inside_thinking else header), content + with_dummy.rpartition(DUMMY_REPLY)[2]
