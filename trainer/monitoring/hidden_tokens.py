"""Hide secrets in episodes that are saved as tokens, which anyone with the tokenizer can read."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from config.log import warn_once
from config.secrets import KnownSecrets
from rollout.batch import Array, Batch, objects
from rollout.tokenizer import Tokenizer

Decode = Callable[[Array], str]


def without_secrets(batch: Batch, tokenizer: Tokenizer) -> Batch:
    """Return the episodes with asterisks for the tokens of each secret.

    Every token keeps its place.
    """
    secrets, decode = KnownSecrets(), tokenizer.backend.decode
    asterisk = tokenizer.backend.encode("*", add_special_tokens=False)[-1]

    def hide_in(token_ids: Array) -> Array:
        for secret in secrets.found_in(decode(token_ids)):
            _overwrite(token_ids, secret, decode, asterisk)
            warn_once(
                "saved episodes",
                "warning: Secrets are hidden in the saved episodes, so a replay of them differs "
                "from their step.",
            )
        return token_ids

    # The update still needs the real tokens, so only copies are changed.
    token_ids = batch.token_ids.copy()
    for row in batch.split(token_ids):
        hide_in(row)
    prompts = {
        key: replace(one, token_ids=hide_in(one.token_ids.copy()))
        for key, one in batch.prompts.items()
    }
    if batch.teacher_prompts is not None:
        batch = batch.with_columns(
            teacher_prompts=objects([hide_in(row.copy()) for row in batch.teacher_prompts])
        )
    is_hidden = token_ids != batch.token_ids
    # The few tokens among which the sampler chose would give a secret away.
    if batch.kept_sets is not None:
        has_sampled_one = batch.row_sums(is_hidden & batch.sampled) > 0
        batch = batch.with_columns(
            kept_sets=np.where(has_sampled_one, objects([None]), batch.kept_sets)
        )
    return batch.with_columns(
        prompts=prompts,
        token_ids=token_ids,
        mask=batch.mask & ~is_hidden,
        texts=objects(secrets.hide(batch.texts.tolist())),
        extras={
            secrets.hide(name): objects(secrets.hide(column.tolist()))
            for name, column in batch.extras.items()
        },
    )


def _overwrite(token_ids: Array, secret: str, decode: Decode, filler: int) -> None:
    """Replace the shortest runs of tokens that spell the secret, in place."""
    while secret in decode(token_ids):
        start, end = _first_span(token_ids, secret, decode)
        token_ids[start:end] = filler
        token_ids = token_ids[end:]


def _first_span(token_ids: Array, secret: str, decode: Decode) -> tuple[int, int]:
    # The shortest beginning that spells the secret gives the end, and then the same finds the
    # start.
    end = bisect_left(
        range(len(token_ids)), True, key=lambda end: secret in decode(token_ids[:end])
    )
    too_late = bisect_left(
        range(end), True, key=lambda start: secret not in decode(token_ids[start:end])
    )
    return too_late - 1, end
