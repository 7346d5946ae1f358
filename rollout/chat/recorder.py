"""Record each reply of an episode: as tokens to train, as a turn to extend, and in the trace."""

from rollout.chat.contexts import Asked
from rollout.chat.draft import Draft
from rollout.chat.exchanges import exchange_of
from rollout.chat.history import Turn, Written, base_of, cause_of_branch
from rollout.chat.interface import Reply
from rollout.chat.reading import Reading, ReplyReader
from rollout.chat.request import COMPLETES_PREVIOUS, Message
from rollout.chat.thinking import is_left_open
from rollout.chat.trace import Trace
from rollout.chat.tree import Context, TokenTree

CUT_BY_MAX_TOKENS = "agent/replies_cut_by_max_tokens"


class Recorder:
    """The replies of one episode, in the order in which they ended."""

    def __init__(self, tree: TokenTree, trace: Trace, row_messages: list[Message]) -> None:
        self.turns: list[Turn] = []
        self._tree, self._trace, self._row_messages = tree, trace, row_messages

    def add(self, asked: Asked, draft: Draft, reading: Reading, finish: str) -> None:
        tree, trace, reply, prepared = self._tree, self._trace, reading.reply, asked.prepared
        known = len(tree.contexts)
        context, shared = tree.add(prepared.tokens, reading.completion, asked.stands_alone)
        turn = self._turn(asked, draft.reader, reading, context)
        # Each context after the first is a branch.
        if 0 < known < len(tree.contexts):
            branch = {
                "request": trace.replies + 1,
                "cause": cause_of_branch(turn, self.turns, draft.index),
            }
            trace.branches.append(branch | {"tokens": reply.prompt_tokens, "shared": shared})
        # A request that adds tokens after a reply is one input, however many choices it has.
        if trace.replies and shared < reply.prompt_tokens and not draft.index:
            trace.inputs += 1
        trace.replies += 1
        if finish == "max_tokens":
            trace.counts[CUT_BY_MAX_TOKENS] += 1
        exchange = exchange_of(
            turn,
            self.turns,
            text=reply.text + (reply.stop or ""),
            finish=finish,
            branch=tree.contexts.index(context),
            prompt_tokens=reply.prompt_tokens,
            sampled_tokens=reply.completion_tokens,
        )
        trace.exchanges.append(exchange)
        self.turns.append(turn)
        self._show_to_rewards(turn, asked.opening)

    def written_response(self) -> list[int] | None:
        """Return the last reply's history as it was sampled, if the template has rewritten it.

        A reward function then still sees all that the model wrote, such as its earlier thinking.
        """
        first, parts = self.turns[-1], list[list[int]]()
        while first.parent:
            parts.append(first.added_ids)
            first = first.parent
        ids = [*first.tokens().token_ids, *(token for part in reversed(parts) for token in part)]
        if ids == self.turns[-1].tokens().token_ids:
            return None
        mask, places = self._tree.transcript.mask, enumerate(first.context.row_indices)
        return ids[next(index for index, place in places if place >= 0 and mask[place]) :]

    def _turn(self, asked: Asked, reader: ReplyReader, reading: Reading, context: Context) -> Turn:
        reply = reading.reply
        messages, replies = _with_reply(asked, reader, reply)
        valid_calls = sum(not call.error for call in reply.tool_calls)
        kept, base = base_of([] if asked.stands_alone else self.turns, messages[:-1])
        return Turn(
            messages,
            asked.variables,
            replies,
            context,
            length=reply.prompt_tokens + reply.completion_tokens,
            base=base,
            kept=kept,
            parent=asked.prepared.parent,
            added_ids=[*asked.prepared.added_ids, *reading.completion.token_ids],
            without_thinking=asked.prepared.without_thinking,
            has_ended=reading.has_ended,
            has_withheld_calls=0 < len(reply.message.get("tool_calls", ())) < valid_calls,
            digest=asked.prepared.digest,
        )

    def _show_to_rewards(self, turn: Turn, opening: str) -> None:
        trace, own = self._trace, self._row_messages
        trace.is_restarted = not (len(own) <= min(turn.replies) and turn.agreement(own) == len(own))
        skipped = 0 if trace.is_restarted else len(own)
        trace.messages = turn.as_written()[skipped:]
        trace.sampled, trace.opening = [index - skipped for index in turn.replies], opening


def _with_reply(
    asked: Asked, reader: ReplyReader, reply: Reply
) -> tuple[list[Message], dict[int, Written]]:
    """Return a turn's messages and replies.

    A beginning that the agent gave is part of the reply.
    """
    prepared, beginning = asked.prepared, asked.beginning
    is_open = reader.is_open and not is_left_open(beginning)
    held, earlier = reader.held_message(reply, beginning, is_open), prepared.messages
    text, given = reply.text, reply.message
    if asked.chat.continues:
        earlier, text = earlier[:-1], beginning + text
        given = given | {"content": beginning + given["content"]}
    elif prepared.ends_in_reply:
        held[COMPLETES_PREVIOUS] = True
    stop = reply.stop or ""
    as_text = [{"role": "assistant", "content": content} for content in (text, text + stop)]
    written = Written(text + stop, (given, *as_text), beginning + reply.text + stop)
    return [*earlier, held], prepared.replies | {len(earlier): written}
