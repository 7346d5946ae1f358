"""Separate the prompt from sides that hold it, and find the pairs that cannot be compared."""

import re
from collections.abc import Sequence

from rollout.tokenizer import Messages

EQUAL = "the sides are equal"
OTHER_PROMPTS = "the sides have different prompts"
TRANSCRIPT = re.compile(r"\s*Human:")
"""The start of a conversation that is written as text, as in Anthropic's hh-rlhf."""
SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")
LAST_REPLY = "\n\nAssistant:"
# Thai, Chinese and Japanese put no spaces between words, so their text may be split anywhere.
INSIDE_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]{2}")


class BadPairError(ValueError):
    """A row that can be read but must not be trained on. `data.filter_bad_pairs` drops it."""

    def __init__(self, fault: str, detail: str = "") -> None:
        super().__init__(f"{fault}{detail}")
        self.fault, self.detail = fault, detail
        """Such rows are counted by their fault, without the detail."""


def split_conversations(sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Return the messages that the conversations share before a reply, and the rest of each."""
    first, last = sides[0], sides[-1]
    if len(sides) == 1:
        replies = [index for index, turn in enumerate(first) if turn["role"] == "assistant"]
        shared = replies[-1] if replies else len(first)
    elif first == last:
        raise BadPairError(EQUAL)
    else:
        shared = _shared_length(first, last)
    return first[:shared], [side[shared:] for side in sides]


def require_same_context(sides: list[Messages], prompt_length: int) -> None:
    """Raise unless the first thing in which the sides differ is a reply."""
    if len(sides) == 1 or not all(sides):
        return
    shared, rests = split_conversations(sides)
    if all(rests) and any(rest[0]["role"] != "assistant" for rest in rests):
        number = prompt_length + len(shared) + 1
        raise BadPairError(OTHER_PROMPTS, f": they part at message {number}, which is no reply")


def split_texts(chosen: str, rejected: str) -> tuple[str, list[str]]:
    """Return the whole words with which both texts start, and the rest of each."""
    if chosen == rejected:
        raise BadPairError(EQUAL)
    if TRANSCRIPT.match(chosen) and TRANSCRIPT.match(rejected):
        _check_transcripts(chosen, rejected)
    end = _shared_length(chosen, rejected)
    # A side that ends where the other goes on keeps its last word, so as not to be empty.
    end = max(0, min(end, len(chosen.rstrip()) - 1, len(rejected.rstrip()) - 1))
    while end and (INSIDE_WORD.match(chosen, end - 1) or INSIDE_WORD.match(rejected, end - 1)):
        end -= 1
    prompt = chosen[:end].removesuffix(" ")  # Tokenizers put a space into the word after it.
    if not prompt.strip():
        raise BadPairError(
            OTHER_PROMPTS,
            ": they begin differently. If a column has the prompt, name it in data.prompt_key",
        )
    return prompt, [text[len(prompt) :] for text in (chosen, rejected)]


def transcript_messages(text: str) -> Messages:
    """Return the turns of a text that `TRANSCRIPT` matches."""
    _, *parts = SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said.strip()}
        for speaker, said in zip(parts[::2], parts[1::2], strict=True)
    ]


def _shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _check_transcripts(chosen: str, rejected: str) -> None:
    """Raise unless they differ only in their last reply. Plain text cannot mark other turns."""
    contexts, _, replies = zip(*(t.rpartition(LAST_REPLY) for t in (chosen, rejected)), strict=True)
    if contexts[0] != contexts[1]:
        raise BadPairError(OTHER_PROMPTS, ": they part before the last reply")
    if not all(reply.strip() for reply in replies):
        raise BadPairError("a side is empty")
