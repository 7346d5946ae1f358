"""Tokenize the prompt and the sides of a preference row, and cut them to a length."""

from typing import NamedTuple

from rollout.batch import shared_length
from rollout.tokenizer import Messages
from trainer.data.encoding import PromptEncoder, truncate
from trainer.data.examples import Example
from trainer.data.turns import TrainedSpan, TurnEncoder


class Reply(NamedTuple):
    """The tokens that follow the prompt, and a mask that is true on those that are trained."""

    token_ids: list[int]
    mask: list[bool]


class PairTokens(NamedTuple):
    """A tokenized row: the tokens of its prompt, and each side's replies by its sample number.

    A side has one reply, unless the chat template rewrites its earlier turns. Each of them then
    follows the prompt on its own.
    """

    prompt: list[int]
    sides: dict[int, list[Reply]]

    @property
    def longest(self) -> int:
        """The length of the longest sequence, which `data.max_length` limits."""
        return len(self.prompt) + max(map(len, self._all_replies))

    @property
    def total(self) -> int:
        """The number of tokens that are computed, with the prompt once."""
        return len(self.prompt) + sum(map(len, self._all_replies))

    @property
    def _all_replies(self) -> list[list[int]]:
        return [reply.token_ids for side in self.sides.values() for reply in side]

    def cut(self, limit: int, where: str) -> "PairTokens":
        """Return the row with at most `limit` tokens in each sequence, and still with one prompt.

        Left and middle cut the prompt. They cut a reply only if it fills the limit by itself, and
        the prompt then keeps up to half.
        """
        if self.longest <= limit:
            return self
        room = limit - (self.longest - len(self.prompt))
        prompt_limit = limit if where == "right" else room if room > 0 else limit // 2
        prompt = truncate(self.prompt, prompt_limit, where)

        def cut_reply(reply: Reply) -> Reply:
            kept = truncate(list(range(len(reply.mask))), limit - len(prompt), where)
            return Reply([reply.token_ids[at] for at in kept], [reply.mask[at] for at in kept])

        cut = {sample: map(cut_reply, side) for sample, side in self.sides.items()}
        sides = {sample: [one for one in side if any(one.mask)] for sample, side in cut.items()}
        return PairTokens(prompt, sides)


class PairEncoder:
    """An encoder of preference rows, for a policy or for a reward model."""

    def __init__(self, encoder: PromptEncoder, for_reward_model: bool) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer
        self._turns = TurnEncoder(encoder)
        self._for_reward_model = for_reward_model

    def encode(self, example: Example) -> PairTokens:
        """Return a row's tokens, without truncation."""
        assert example.preference
        written = example.preference.sides
        if example.is_text:
            spans = self._plain_spans(example, list(written.values()))
        elif self._for_reward_model:
            spans = self._whole_conversations(example, list(written.values()))
        else:
            spans = [self._trained_turns(example, side) for side in written.values()]
        every_span = [span for side in spans for span in side]
        untrained = min([*span.mask, True].index(True) for span in every_span)
        shared = min(shared_length([span.token_ids for span in every_span]), untrained)
        sides = {
            sample: [Reply(span.token_ids[shared:], span.mask[shared:]) for span in side]
            for sample, side in zip(written, spans, strict=True)
        }
        return PairTokens(every_span[0].token_ids[:shared], sides)

    def _plain_spans(self, example: Example, sides: list[Messages]) -> list[list[TrainedSpan]]:
        """Tokenize the prompt and each reply as one text, with an end-of-sequence token."""
        messages = self._encoder.with_system_prompt(example.messages)
        prompt = "\n\n".join(message["content"] for message in messages)
        end = self._tokenizer.backend.decode(self._turns.default_end_token)
        replies = [self._escaped(side[0]["content"].removesuffix(end)) for side in sides]
        texts = [prompt, *(prompt + reply for reply in replies)]
        prompt_ids, *wholes = map(self._with_start, self._tokenizer.encode_rendered(texts))
        return _after(prompt_ids, [[*ids, self._turns.default_end_token] for ids in wholes])

    def _whole_conversations(
        self, example: Example, sides: list[Messages]
    ) -> list[list[TrainedSpan]]:
        """Tokenize each side as `RewardModelScorer` will, which renders it all at once."""
        prompt = self._encoder.with_system_prompt(example.messages)
        texts = [self._encoder.render(prompt, example.location, **example.extra_info)]
        for *earlier, last in sides:
            messages = [*prompt, *earlier, last | {"content": self._escaped(last["content"])}]
            variables = example.extra_info | {"add_generation_prompt": False}
            texts.append(self._encoder.render(messages, example.location, **variables))
        prompt_ids, *wholes = self._tokenizer.encode_rendered(texts)
        return _after(prompt_ids, wholes)

    def _trained_turns(self, example: Example, side: Messages) -> list[TrainedSpan]:
        """Tokenize each reply of a side in the context in which the model would write it."""
        prompt = [
            message | {"weight": 0} if message["role"] == "assistant" else message
            for message in example.messages
        ]
        return self._turns.spans_as_written(example._replace(messages=[*prompt, *side]))

    def _escaped(self, reply: str) -> str:
        """Return a reply as it is read. In RL, a reward model gets no special token from one."""
        return self._tokenizer.escape_special_tokens(reply) if self._for_reward_model else reply

    def _with_start(self, ids: list[int]) -> list[int]:
        start = self._tokenizer.start_ids
        return ids if ids[: len(start)] == start else start + ids


def _after(prompt: list[int], wholes: list[list[int]]) -> list[list[TrainedSpan]]:
    """Return each side as one span, which is trained from where any of them leaves the prompt."""
    shared = shared_length([prompt, *wholes])
    return [
        [TrainedSpan(ids, [False] * shared + [True] * (len(ids) - shared), ())] for ids in wholes
    ]
