"""From a conversation to tokens and their mask. Each turn is trained in the context in which the model writes it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from config.errors import UserError
from config.schema import MODEL
from rollout.tokenizer import Messages
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.images import PLACEHOLDER, StoredImage

OPEN, CLOSE = "<think>", "</think>"
STAND_IN = "REPLY"


class TrainedSpan(NamedTuple):
    token_ids: list[int]
    mask: list[bool]
    images: tuple[StoredImage, ...]


class TurnEncoder:
    def __init__(self, prompts: PromptEncoder) -> None:
        self._prompts = prompts
        self._tokenizer = tokenizer = prompts.tokenizer
        if not tokenizer.stop_ids:
            raise UserError(
                "The model names no end-of-sequence token to end a response with. Set one in its tokenizer."
            )
        eos = tokenizer.backend.eos_token_id
        self._plain_end = tokenizer.stop_ids[0] if eos is None else eos

    def passages(self, example: Example) -> list[TrainedSpan]:
        """Just one, unless the template rewrites earlier turns: a turn starts another where its context differs."""
        passages: list[TrainedSpan] = []
        for number, message in enumerate(example.messages):
            if message["role"] == "assistant":
                images = example.images[: sum(one["content"].count(PLACEHOLDER) for one in example.messages[:number])]
                context, reply = self._turn(example._replace(images=images), number)
                known = passages[-1] if passages else None
                mask = passages.pop().mask if known and context[: len(known.mask)] == known.token_ids else []
                passages.append(
                    TrainedSpan(
                        context + reply, mask + [False] * (len(context) - len(mask)) + [True] * len(reply), images
                    )
                )
        return passages

    def _turn(self, example: Example, number: int) -> tuple[list[int], list[int]]:
        earlier, message = example.messages[:number], example.messages[number]
        if not self._prompts.uses_template(earlier):
            [context] = self._prompts.encode([example._replace(messages=earlier)])
            return context, [*self._tokenizer.encode_rendered([message["content"]])[0], self._plain_end]
        render = functools.partial(self._prompts.render, place=example.place, **example.extra_info)
        if not (texts := _context_and_reply(render, [*self._prompts.with_system_prompt(earlier), message])):
            raise UserError(
                f"{example.place}: the chat template does not write message {number + 1} as the continuation of its "
                f"own prompt, so the turn cannot be found. Set {MODEL}.custom_chat_template."
            )
        context, whole = self._tokenizer.encode_rendered([texts[0], "".join(texts)])
        # Where a token spans the seam, the model would have met the context's own last token.
        reply = (
            whole[len(context) :]
            if whole[: len(context)] == context
            else self._tokenizer.encode_rendered([texts[1]])[0]
        )
        return self._prompts.with_image_tokens(context, example.images, example.place), self._up_to_end_token(reply)

    def _up_to_end_token(self, reply: list[int]) -> list[int]:
        """What the template writes behind it is not the model's."""
        stops, backend = self._tokenizer.stop_ids, self._tokenizer.backend
        text_ends = len(reply)
        while text_ends and (reply[text_ends - 1] in stops or not backend.decode(reply[text_ends - 1]).strip()):
            text_ends -= 1
        end = next((place for place in range(text_ends, len(reply)) if reply[place] in stops), None)
        return [*reply[:text_ends], self._plain_end] if end is None else reply[: end + 1]


def _context_and_reply(render: Callable[..., str], messages: Messages) -> tuple[str, str] | None:
    *earlier, message = messages
    context, whole, content = render(earlier), render(messages, asks_reply=False), message["content"]
    # Some templates open the thinking in their prompt, and leave it out of a finished turn.
    header = context.rpartition(OPEN)[0] if context.rstrip().endswith(OPEN) else context
    for start in (context, header):
        if whole.startswith(start) and (CLOSE not in content or CLOSE in whole[len(start) :]):
            return start, whole[len(start) :]
    _, found, ending = render([*earlier, {"role": "assistant", "content": STAND_IN}], asks_reply=False).rpartition(
        STAND_IN
    )
    if message.get("tool_calls") or not found:
        return None
    return context if CLOSE in content and OPEN not in content else header, content + ending
