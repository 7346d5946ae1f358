"""Sample the next token of each row, for the built-in engine."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from rollout.engines.base import Sampling
from rollout.engines.bitmaps import is_left_out, kept_bitmaps
from rollout.engines.row_groups import rows_by_key
from rollout.engines.running import RunningRequest
from rollout.kept_sets import encode_sets
from rollout.transfer import to_device


def sample_next(
    logits: Tensor, rows: Sequence[RunningRequest], uniforms: Tensor, version: int
) -> Tensor:
    """Add a token to each of these requests, and return the tokens."""
    samplings = [row.request.sampling for row in rows]
    tokens, log_probs = _sample_each(_constrained(logits, rows), samplings, uniforms)
    chosen = log_probs.gather(-1, tokens[:, None])[:, 0]
    for row, token, log_prob in zip(rows, tokens.tolist(), chosen.tolist(), strict=True):
        row.add_token(token, log_prob, version)
        if row.guide:
            row.guide.accept([token])
    _record_kept_sets(log_probs, rows)
    _record_top_log_probs(log_probs, rows)
    return tokens


def _sample_each(
    logits: Tensor, samplings: list[Sampling], uniforms: Tensor
) -> tuple[Tensor, Tensor]:
    """Do what `sample_tokens` does, with a `Sampling` for each row."""
    kinds = [(sampling.temperature, sampling.top_p, sampling.top_k) for sampling in samplings]
    sampling_of = dict(zip(kinds, samplings, strict=True))
    if len(sampling_of) == 1:
        return sample_tokens(logits, samplings[0], uniforms)
    tokens = torch.empty(len(logits), dtype=torch.int64, device=logits.device)
    log_probs = torch.empty_like(logits, dtype=torch.float32)
    uniforms = uniforms.to(logits.device)
    for kind, rows in rows_by_key(kinds, logits.device).items():
        drawn = sample_tokens(logits[rows], sampling_of[kind], uniforms[rows])
        tokens[rows], log_probs[rows] = drawn
    return tokens, log_probs


def sample_tokens(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return each row's token, given a uniform number, and the log-probs it was drawn from."""
    logits = logits.float()
    if sampling.temperature == 0:
        log_probs = logits.log_softmax(-1)
        return log_probs.argmax(-1), log_probs
    log_probs = _apply_top_k_top_p(logits / sampling.temperature, sampling).log_softmax(-1)
    return draw(log_probs.exp(), uniforms), log_probs


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return an index for each row, with a probability in proportion to its weight."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    targets = uniforms.to(cumulative)[:, None] * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, targets, right=True)
    return index[:, 0].clamp_(max=weights.shape[1] - 1)


def _constrained(logits: Tensor, rows: Sequence[RunningRequest]) -> Tensor:
    """Mask, in place, the tokens that the rows' constraints rule out."""
    if bitmaps := {index: row.guide.next_bitmap() for index, row in enumerate(rows) if row.guide}:
        allowed = to_device(np.stack(list(bitmaps.values())), logits.device).view(torch.uint8)
        guided = list(bitmaps)
        logits[guided] = logits[guided].masked_fill(
            is_left_out(allowed, logits.shape[1]), -torch.inf
        )
    return logits


def _apply_top_k_top_p(logits: Tensor, sampling: Sampling) -> Tensor:
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        sorted_probs, order = logits.softmax(-1).sort(descending=True)
        # The token that crosses top-p is kept, so at least one is.
        is_dropped = sorted_probs.cumsum(-1) - sorted_probs >= sampling.top_p
        logits = logits.masked_fill(is_dropped.scatter(-1, order, is_dropped), -torch.inf)
    return logits


def _record_kept_sets(log_probs: Tensor, rows: Sequence[RunningRequest]) -> None:
    if wanted := [index for index, row in enumerate(rows) if row.needs_kept_sets]:
        bitmaps = kept_bitmaps(log_probs)[wanted].cpu().numpy().view(np.int32)
        for index, kept in zip(wanted, encode_sets(bitmaps), strict=True):
            rows[index].add_kept_set(kept)


def _record_top_log_probs(log_probs: Tensor, rows: Sequence[RunningRequest]) -> None:
    if most := max(row.request.top_log_probs for row in rows):
        values, ids = log_probs.topk(min(most, log_probs.shape[1]))
        for row, row_ids, row_values in zip(rows, ids.tolist(), values.tolist(), strict=True):
            if row.request.top_log_probs:
                row.add_top_log_probs(row_ids, row_values)
