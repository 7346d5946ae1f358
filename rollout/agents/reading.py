"""Read sampled tokens as a reply: its text up to any stop sequence, its thinking and its tool calls."""

from dataclasses import replace
from typing import NamedTuple

from rollout.agents.chat import Chat
from rollout.agents.interface import Reply
from rollout.agents.tool_calls import Parser, with_schema_types
from rollout.agents.tool_formats import text_before_calls
from rollout.batch import Finish
from rollout.engines.base import Completion, Request
from rollout.replies import PROMPT_END_TOKENS, as_message, opened_tags
from rollout.tokenizer import Tokenizer


class Reading(NamedTuple):
    """A reply, with the tokens that stand for it in a later request."""

    reply: Reply
    completion: Completion
    """The tokens to train on, which end with the stop sequence if there was one."""
    kept: int
    """How many of those lie wholly before the stop sequence."""
    ending: list[int]
    """The tokens of the text between those and the stop sequence."""
    opening: str
    """The tags with which the request has begun the reply."""


def read_reply(tokenizer: Tokenizer, parser: Parser, chat: Chat, request: Request, completion: Completion) -> Reading:
    decode, ids = tokenizer.backend.decode, completion.token_ids
    kept, ending, written = len(ids), list[int](), decode(ids) if chat.stop else ""
    start, stop = min(((written.index(text), text) for text in chat.stop if text in written), default=(0, None))
    if stop:
        count = len(ids)
        while stop in decode(ids[: count - 1]):
            count -= 1
        while not written[:start].startswith(before := decode(ids[:kept])):
            kept -= 1
        [ending] = tokenizer.encode_rendered([written[len(before) : start]])
        per_token = {name: getattr(completion, name)[:count] for name in ("token_ids", "log_probs", "versions")}
        if (choices := completion.routed_experts) is not None:
            per_token["routed_experts"] = choices[: len(request.prompt_ids) + count - 1]
        completion = replace(completion, finish=Finish.STOP, **per_token)
    visible, was_cut = [*ids[:kept], *ending], completion.finish == Finish.LENGTH
    calls = with_schema_types(parser(decode(visible if was_cut or stop else visible[:-1])), chat.tools)
    [text] = tokenizer.decode([visible])
    opening = opened_tags(decode(request.prompt_ids[-PROMPT_END_TOKENS:]))
    message = as_message({"role": "assistant", "content": text}, opening)
    if chat.tools and (valid := [call for call in calls if not call.error][: chat.max_calls]):
        message["content"] = text_before_calls(message["content"])
        message["tool_calls"] = [
            {
                "id": f"call_{request.seed:x}_{number}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for number, call in enumerate(valid)
        ]
    reply = Reply(text, calls, was_cut, message, stop, len(request.prompt_ids), len(completion.token_ids))
    return Reading(reply, completion, kept, ending, opening)
