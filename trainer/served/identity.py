"""Find the model that the config means on a server, and check that it has the right tokenizer."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from config.errors import StopError
from rollout.tokenizer import Tokenizer
from trainer.served.server import ModelCard, RefusedError, Server

TOKENS_PER_REQUEST = 4096
# Tokens that hold a part of a character all decode alike, so they are reached through characters:
# all of Unicode's first plane but the surrogates, the emoji, and some of each later plane.
CODE_POINTS = (range(0xD800), range(0xE000, 0x10000), range(0x1F000, 0x1FB00))
LATER_PLANES = range(0x10000, 0x110000, 0x1000)


class _Text(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]
    token_strs: list[str | None]


def chosen_model(server: Server, cards: list[ModelCard], paths: Sequence[str]) -> ModelCard:
    """Return the model of `served_model_name`, else that of one of `paths`, else the only one."""
    if name := server.served.served_model_name:
        fitting = [card for card in cards if card.id == name]
    elif paths:
        wanted = set(map(_normal, paths))
        fitting = [card for card in cards if _normal(card.id) in wanted]
        fitting = fitting or [card for card in cards if _normal(card.root or "") in wanted]
    else:
        # A server lists one model once for each of its names.
        fitting = cards if len({card.root or card.id for card in cards}) == 1 else []
    if fitting:
        return fitting[0]
    served = ", ".join(f"{card.id!r:.200}" for card in cards[:10]) or "no model"
    missing = f", and not {name or paths[0]!r}" if name or paths else ""
    raise StopError(
        f"{server.label} has {served}{missing}. Check the url, or name the model that you mean in "
        f"{server.section}.served_model_name."
    )


def vocabulary_difference(server: Server, model: str, tokenizer: Tokenizer) -> str | None:
    """Describe a token that the server numbers differently, if there is any. It may have more."""
    vocabulary = tokenizer.backend.get_vocab()
    try:
        return _decoding_difference(
            server, model, tokenizer, sorted(vocabulary.values())
        ) or _encoding_difference(server, model, tokenizer, vocabulary)
    except RefusedError as error:
        raise StopError(
            f"{error} Its vocabulary is checked through /tokenize and /detokenize, so make both "
            "reachable."
        ) from None


def _decoding_difference(
    server: Server, model: str, tokenizer: Tokenizer, ids: list[int]
) -> str | None:
    """Have the server decode every id, and halve a part that differs until one id is left."""
    read = partial(msgspec.json.decode, type=_Text)
    parts, difference = _in_parts(ids, TOKENS_PER_REQUEST), None
    while parts:
        bodies = [{"model": model, "tokens": part} for part in parts]
        answers = server.results([server.submit("/detokenize", body, read) for body in bodies])
        for part, answer in zip(parts, answers, strict=True):
            own = tokenizer.backend.decode(part)
            # Libraries differ in the spaces that they put between tokens.
            if "".join(own.split()) != "".join(answer.prompt.split()):
                break
        else:
            return difference
        if len(part) == 1:
            return f"id {part[0]} is {answer.prompt!r:.60} there, and {own!r:.60} here"
        difference = f"the ids from {part[0]} to {part[-1]} give another text there"
        parts = _in_parts(part, (len(part) + 1) // 2)
    return difference


def _encoding_difference(
    server: Server, model: str, tokenizer: Tokenizer, vocabulary: dict[str, int]
) -> str | None:
    """Have the server encode the text of every token, and compare each piece's id.

    This tells apart the tokens that decode alike. It does not matter how the server splits a text.
    """
    texts = tokenizer.backend.batch_decode([[number] for number in sorted(vocabulary.values())])
    texts += [chr(point) for points in (*CODE_POINTS, LATER_PLANES) for point in points]
    options = {"model": model, "add_special_tokens": False, "return_token_strs": True}
    bodies = [
        options | {"prompt": "\n".join(part)} for part in _in_parts(texts, TOKENS_PER_REQUEST)
    ]
    read = partial(msgspec.json.decode, type=_Tokens)
    for answer in server.results([server.submit("/tokenize", body, read) for body in bodies]):
        for number, piece in zip(answer.tokens, answer.token_strs, strict=False):
            if piece and vocabulary.get(piece, number) != number:
                return f"{piece!r:.60} has the id {number} there, and {vocabulary[piece]} here"
    return None


def _in_parts(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _normal(name: str) -> str:
    """Return one spelling for a hub id, or for all paths of a folder."""
    return str(Path(name).expanduser().resolve())
