"""Read sampled tokens as a reply: its text up to any stop sequence, thinking and tool calls."""

from dataclasses import replace
from typing import Any, NamedTuple

from config.errors import first_line
from rollout.batch import Finish
from rollout.chat.interface import Reply
from rollout.chat.log_probs import log_prob_entries
from rollout.chat.request import MAX_NESTING, WRITTEN_THINKING, Chat, Message, is_nested_deeper
from rollout.chat.thinking import CLOSING, begins_in_tags, split_thinking
from rollout.chat.tool_calls import Parser, ToolCall, with_schema_types
from rollout.chat.tool_formats import END_OF_THINKING, text_before_calls
from rollout.engines.base import Completion, Request
from rollout.replies import OPEN, as_message
from rollout.tokenizer import Tokenizer


class Reading(NamedTuple):
    """A reply, as the agent gets it and as the model wrote it."""

    reply: Reply
    completion: Completion
    """The tokens to train on, which end with the stop sequence if there was one."""
    has_ended: bool
    """Whether the model ended its turn."""


class ReplyReader:
    """The reader of one request's reply. `is_open` says that the request ends inside thinking."""

    def __init__(
        self, tokenizer: Tokenizer, parser: Parser, chat: Chat, request: Request, is_open: bool
    ) -> None:
        self.tokenizer, self.chat, self.request, self.is_open = tokenizer, chat, request, is_open
        self._parser = parser

    def read(self, completion: Completion) -> Reading:
        """Read a completion. One that is still paused has been ended by its client."""
        completion, stop, visible = self._cut_at_stop(completion)
        has_ended = completion.finish == Finish.STOP and not stop
        was_cut = completion.finish == Finish.LENGTH
        spoken = completion.part(0, -1) if has_ended else completion
        [text] = self.tokenizer.decode([visible])
        # A call's tags may be special tokens, and its closing tag may be the stop sequence.
        raw_text = self.tokenizer.backend.decode(visible[:-1] if has_ended else visible) + stop
        calls = self.calls(raw_text)
        message = self.message(text, self.call_messages(calls), self.is_open)
        top_count = self.chat.top_log_probs
        log_probs = [] if top_count is None else log_prob_entries(self.tokenizer, spoken, top_count)
        lengths = len(self.request.prompt_ids), len(completion.token_ids)
        reply = Reply(text, calls, was_cut, message, stop or None, *lengths, log_probs)
        finish = Finish.LENGTH if was_cut else Finish.STOP
        return Reading(reply, replace(completion, finish=finish), has_ended)

    def held_message(self, reply: Reply, beginning: str, is_open: bool) -> Message:
        """Return a reply as later contexts hold it: after its `beginning`, and with its stop."""
        text = beginning + reply.text + (reply.stop or "")
        message = self.message(text, reply.message.get("tool_calls", []), is_open)
        if "reasoning_content" in message:
            closing = CLOSING.search(text)
            answer = text[closing.end() :].lstrip() if closing else ""
            message[WRITTEN_THINKING] = text.removesuffix(answer)
        return message

    def message(self, text: str, calls: list[dict[str, Any]], is_open: bool) -> Message:
        message: Message = {"role": "assistant", "content": text}
        if self.chat.is_streamable:
            thinking, message["content"] = split_thinking(text, is_open)
            if thinking is not None:
                message["reasoning_content"] = thinking
        else:
            message = as_message(message, OPEN if is_open else "")
        if calls:
            message |= {"content": text_before_calls(message["content"]), "tool_calls": calls}
        return message

    def calls(self, text: str) -> list[ToolCall]:
        """Return the attempts at calls in a text that still has its special tokens."""
        pieces = [text]
        if self.chat.is_streamable:  # A parser drops all calls before a closing tag, however late.
            pieces = END_OF_THINKING.split(text)
            has_thought = len(pieces) > 1 and begins_in_tags(text, self.is_open)
            pieces = pieces[1:] if has_thought else pieces
        return [call for piece in pieces for call in self._parsed(piece)]

    def call_messages(self, calls: list[ToolCall]) -> list[dict[str, Any]]:
        """Return the calls that the agent gets in the reply's message."""
        valid = [call for call in calls if not call.error] if self.chat.tools else []
        return [
            {
                "id": f"call_{self.request.seed:x}_{number}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for number, call in enumerate(valid[: self.chat.max_calls])
        ]

    def _parsed(self, text: str) -> list[ToolCall]:
        try:
            calls = with_schema_types(self._parser(text), self.chat.tools)
        except Exception as error:  # The model chose the text, so this must not end as an outage.
            return [ToolCall(error=f"The call cannot be read: {first_line(error)}")]
        too_deep = ToolCall(error="The call cannot be read: its arguments are nested too deeply.")
        # A request that sends the call back adds levels of its own.
        limit = MAX_NESTING // 2
        return [too_deep if is_nested_deeper(call.arguments, limit) else call for call in calls]

    def _cut_at_stop(self, completion: Completion) -> tuple[Completion, str, list[int]]:
        """Return the tokens through the first stop sequence, that sequence, and those before it."""
        decode, ids, stops = self.tokenizer.backend.decode, completion.token_ids, self.chat.stop
        written = decode(ids) if stops else ""
        found = [(written.index(text), text) for text in stops if text in written]
        if not found:
            return completion, "", ids
        start, stop = min(found)
        count = len(ids)
        # The engine may have sampled further tokens before the stop sequence was noticed.
        while stop in decode(ids[: count - 1]):
            count -= 1
        kept = count
        while not written[:start].startswith(before := decode(ids[:kept])):
            kept -= 1
        # The stop sequence may begin inside a token.
        [ending] = self.tokenizer.encode_rendered([written[len(before) : start]])
        cut = replace(completion.first(count, len(self.request.prompt_ids)), finish=Finish.STOP)
        return cut, stop, [*ids[:kept], *ending]
