"""List a reply's tokens with their log-probs, in the form of OpenAI's APIs."""

import functools
import re
from itertools import islice
from typing import Any

from rollout.engines.base import Completion
from rollout.engines.stop_texts import PART_OF_A_CHARACTER
from rollout.tokenizer import Tokenizer

SINGLE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


def log_prob_entries(
    tokenizer: Tokenizer, completion: Completion, top_count: int
) -> list[dict[str, Any]]:
    """Return an entry for each token, with that many of the likeliest ones."""

    def entry(token: int, log_prob: float) -> dict[str, Any]:
        raw = _bytes_of(tokenizer, token)
        return {"token": raw.decode(errors="replace"), "logprob": float(log_prob), "bytes": [*raw]}

    likeliest = completion.top_log_probs or [{}] * len(completion.token_ids)
    rows = zip(completion.token_ids, completion.log_probs, likeliest, strict=True)
    return [
        entry(token, log_prob)
        | {"top_logprobs": [entry(*other) for other in islice(others.items(), top_count)]}
        for token, log_prob, others in rows
    ]


@functools.lru_cache(maxsize=2**16)
def _bytes_of(tokenizer: Tokenizer, token: int) -> bytes:
    decode = tokenizer.backend.decode
    # A tokenizer may strip the space from the start of a text, so the token is decoded twice in a
    # row.
    text = decode([token, token])[len(decode([token])) :]
    if PART_OF_A_CHARACTER not in decode([token]):
        return text.encode()
    name = tokenizer.backend.convert_ids_to_tokens(token)
    if single := SINGLE_BYTE.fullmatch(name):
        return bytes.fromhex(single[1])
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    alphabet = {character: byte for byte, character in bytes_to_unicode().items()}
    return bytes(map(alphabet.__getitem__, name)) if {*name} <= alphabet.keys() else text.encode()
