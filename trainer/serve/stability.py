"""What stands in for `stable_reinforce`, whose formula is not published: score centering.

That loss needs the likeliest tokens at each sampled position. The server keeps them, and a datum
names its samples in its provenance spans.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError
from tandem_internal.session_values import Array, Sample
from trainer.serve.results import BYTES_PER_REQUEST

TOP_LOG_PROBS = 8
NOTE = (
    "stable_reinforce has no published formula. This server computes score centering in its place, "
    f"over the sampler's top {TOP_LOG_PROBS} tokens."
)


class Kept(NamedTuple):
    tokens: Array
    top_ids: Array
    top_log_probs: Array

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self) + BYTES_PER_REQUEST


FindKept = Callable[[str], Kept | None]


class KeptSamples:
    """A client's latest samples by sequence id, as many as fit."""

    def __init__(self, max_mb: float) -> None:
        self._room = max_mb * 1e6
        self._samples: dict[str, Kept] = {}

    def add(self, sequence_id: str, sample: Sample) -> None:
        assert sample.top_ids is not None and sample.top_log_probs is not None
        kept = self._samples[sequence_id] = Kept(
            np.array(sample.tokens, dtype=np.int32),
            sample.top_ids[:, :TOP_LOG_PROBS].astype(np.int32),
            sample.top_log_probs[:, :TOP_LOG_PROBS].astype(np.float32),
        )
        self._room -= kept.size
        while self._room < 0:
            self._room += self._samples.pop(next(iter(self._samples))).size

    def get(self, sequence_id: str) -> Kept | None:
        return self._samples.get(sequence_id)


def top_columns(
    spans: Sequence[pb.ProvenanceSpan], targets: Array, advantages: Array, find: FindKept
) -> dict[str, Array]:
    """Return a datum's columns for score centering."""
    ids = np.zeros((len(targets), TOP_LOG_PROBS), dtype=np.int32)
    log_probs = np.full(ids.shape, -np.inf, dtype=np.float32)
    lengths = [span.sampled_tokens.length or span.prompt_tokens.length for span in spans]
    if sum(lengths) != len(targets) or min(lengths) < 0:
        raise UserError(
            "stable_reinforce needs spans that cover target_tokens. Use Datum.with_provenance, or "
            "another loss."
        )
    for span, end in zip(spans, np.cumsum(lengths), strict=True):
        sampled = span.sampled_tokens
        own = slice(end - sampled.length, end)
        if advantages[own].any():
            kept = _span_of(sampled, targets[own], find)
            ids[own], log_probs[own] = kept.top_ids, kept.top_log_probs
    if advantages[np.isinf(log_probs[:, 0])].any():
        raise UserError(
            "stable_reinforce trains only on sampled tokens, but a token of a prompt span has an "
            "advantage. Set it to 0, or use another loss."
        )
    return {"sampler_top_ids": ids, "sampler_top_log_probs": log_probs}


def _span_of(span: pb.SampledProvenanceSpan, targets: Array, find: FindKept) -> Kept:
    if (whole := find(span.sequence_id)) is None:
        raise UserError(
            f"stable_reinforce needs the server's record of the sample {span.sequence_id!r:.100}. "
            "Sample with record_stability_info=True and keep that client open. If you did, newer "
            "samples have replaced it: raise serve.max_client_mb."
        )
    kept = Kept(*(array[span.offset : span.offset + span.length] for array in whole))
    if not np.array_equal(kept.tokens, targets):
        raise UserError(
            f"target_tokens differ from the sample {span.sequence_id!r:.100} that their span "
            "names. Check the span's offset and length."
        )
    return kept
