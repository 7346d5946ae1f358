"""Check a request for samples, and compute all that it asks for."""

import asyncio
import secrets
from pathlib import Path
from typing import Any

import numpy as np
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError
from rollout.engines.base import MAX_TOP_LOG_PROBS
from tandem_internal.session_values import Array, Output, Row, Sample, SampleSettings
from trainer.serve.datums import BYTES_PER_CELL
from trainer.serve.offer import Offer
from trainer.serve.results import awaited
from trainer.serve.scoring import Scoring
from trainer.serve.stability import TOP_LOG_PROBS
from trainer.serve.tensors import ONLY_TEXT, Tensor, float_bytes, int_bytes, whole_numbers
from trainer.session.session import Session

NO_LOG_PROB = -99999.0
"""With the token 0, it fills the cells of a top-k table that hold nothing."""
NO_TARGET = -1
MOST_STOPS, LONGEST_STOP = 64, 256


class Question:
    """A request for samples, and for the log-probs of their prompt."""

    def __init__(
        self, request: types.SampleRequest, offer: Offer, end_ids: tuple[int, ...]
    ) -> None:
        """`end_ids` are the tokens with which the model ends a text."""
        self._prompt = _prompt_of(request, offer)
        self.settings = _settings_of(request, offer, end_ids)
        self.is_recorded = bool(request.record_stability_info)
        self._sample_top_k = request.topk_sample_logprobs
        self._prompt_top_k = request.topk_prompt_logprobs
        self._wants_prompt_log_probs = bool(request.prompt_logprobs)
        self._first_scored = self._first_scored_of(request)
        self._targets = self._targets_of(request, offer)
        if not 0 <= self._sample_top_k <= MAX_TOP_LOG_PROBS:
            raise UserError(f"topk_sample_logprobs must be from 0 to {MAX_TOP_LOG_PROBS}.")
        offer.require_width("topk_sample_logprobs", self._sample_top_k)
        offer.require_width("topk_prompt_logprobs", self._prompt_top_k)
        if request.prompt_alt_tokens_k:
            raise UserError(
                "This server does not have prompt_alt_tokens_k. Use topk_prompt_logprobs."
            )
        self._require_answer_fits(offer)

    @property
    def is_reshaped(self) -> bool:
        """Whether its samples have other log-probs than a pass would give them."""
        settings = self.settings
        return settings.temperature not in (0, 1) or settings.top_p < 1 or settings.top_k > 0

    @property
    def size(self) -> int:
        """About the bytes that it takes until it is answered, without its samples."""
        width = 1 + self._prompt_top_k + (self._targets.width if self._targets else 0)
        return len(self._prompt) * width * BYTES_PER_CELL

    async def ask(
        self, session: Session, scoring: Scoring, weights: Path | None
    ) -> tuple[list[Sample], pb.SampleResponse]:
        calls: list[asyncio.Future[Any] | None] = [
            self._score_prompt(scoring, weights),
            self._score_targets(scoring, weights),
            asyncio.create_task(self._sample(session, weights)),
        ]
        try:
            prompt, targets, samples = await asyncio.gather(*map(_result_of, calls))
        finally:
            for call in filter(None, calls):
                call.cancel()
        answer = pb.SampleResponse(sequences=map(self._sequence, samples))
        if self._wants_prompt_log_probs:
            scored = prompt.log_probs[0] if prompt else []
            answer.prompt_logprobs = float_bytes(np.append([np.nan] * self._first_scored, scored))
        if self._prompt_top_k:
            answer.topk_prompt_logprobs.CopyFrom(self._prompt_top(prompt))
        if self._targets:
            is_asked = self._targets.dense(NO_TARGET) != NO_TARGET
            log_probs = np.where(is_asked, targets.log_probs[0], 0)
            answer.target_prompt_logprobs.CopyFrom(self._targets.in_its_layout(log_probs))
        return samples, answer

    async def _sample(self, session: Session, weights: Path | None) -> list[Sample]:
        return await awaited(session.sample(weights, self._prompt, self.settings))

    def _score_prompt(
        self, scoring: Scoring, weights: Path | None
    ) -> asyncio.Future[Output] | None:
        context, scored = np.split(self._prompt, [self._first_scored])
        if not ((self._wants_prompt_log_probs or self._prompt_top_k) and len(scored)):
            return None
        return scoring.score(weights, Row(context, scored), self._prompt_top_k)

    def _score_targets(
        self, scoring: Scoring, weights: Path | None
    ) -> asyncio.Future[Output] | None:
        if not self._targets:
            return None
        targets = self._targets.dense().clip(min=0)
        return scoring.score(weights, Row(self._prompt[:1], self._prompt[1:], targets=targets))

    def _prompt_top(self, output: Output | None) -> pb.TopkLogprobs:
        ids = np.zeros((len(self._prompt), self._prompt_top_k), dtype=np.int32)
        log_probs = np.full(ids.shape, -np.inf, dtype=np.float32)
        if output and output.top_ids and output.top_log_probs:
            ids[self._first_scored :] = output.top_ids[0]
            log_probs[self._first_scored :] = output.top_log_probs[0]
        return _top_table(ids, log_probs)

    def _sequence(self, sample: Sample) -> pb.SampledSequence:
        sequence = pb.SampledSequence(
            stop_reason=pb.STOP_REASON_LENGTH if sample.is_truncated else pb.STOP_REASON_STOP,
            tokens=int_bytes(sample.tokens),
            logprobs=float_bytes(sample.log_probs),
        )
        if k := self._sample_top_k:
            assert sample.top_ids is not None and sample.top_log_probs is not None
            table = _top_table(sample.top_ids[:, :k], sample.top_log_probs[:, :k])
            sequence.topk_sampled_logprobs.CopyFrom(table)
        return sequence

    def _first_scored_of(self, request: types.SampleRequest) -> int:
        length, last_n = len(self._prompt), request.prompt_logprobs_last_n
        if last_n is not None and not 0 < last_n < length:
            raise UserError(f"prompt_logprobs_last_n must be from 1 to {length - 1} here.")
        return 1 if last_n is None else length - last_n

    def _targets_of(self, request: types.SampleRequest, offer: Offer) -> Tensor | None:
        if request.target_prompt_logprobs is None:
            return None
        targets = Tensor.of_json_ids("target_prompt_logprobs", request.target_prompt_logprobs)
        if targets.shape != (len(self._prompt) - 1, targets.width):
            raise UserError(f"{targets.name} must have the shape ({len(self._prompt) - 1}, K).")
        offer.require_width(targets.name, targets.width)
        offer.require_tokens(targets.name, targets.values[targets.values != NO_TARGET])
        return targets

    def _require_answer_fits(self, offer: Offer) -> None:
        room = offer.context_length - len(self._prompt)
        tokens = self.settings.n * min(self.settings.max_tokens or room, room)
        size = tokens * (1 + self.settings.top_log_probs) * BYTES_PER_CELL
        if size > offer.config.max_client_mb * 1e6:
            raise UserError(
                f"These samples could take {size / 1e6:.3g} MB, which is more than "
                "serve.max_client_mb. Lower num_samples or max_tokens, or raise it."
            )


async def _result_of(call: asyncio.Future[Any] | None) -> Any:
    return await call if call else None


def _top_table(ids: Array, log_probs: Array) -> pb.TopkLogprobs:
    is_filled = np.isfinite(log_probs)
    return pb.TopkLogprobs(
        token_ids=int_bytes(np.where(is_filled, ids, 0)),
        logprobs=float_bytes(np.where(is_filled, log_probs, NO_LOG_PROB)),
        length=ids.shape[0],
        k=ids.shape[1],
    )


def _prompt_of(request: types.SampleRequest, offer: Offer) -> Array:
    tokens: list[int] = []
    for chunk in request.prompt.chunks:
        if not isinstance(chunk, types.EncodedTextChunk):
            raise UserError(ONLY_TEXT.format(chunk.type))
        tokens += chunk.tokens
    offer.require_length("The prompt", len(tokens))
    prompt = whole_numbers("The prompt", tokens)
    offer.require_tokens("The prompt", prompt)
    return prompt


def _settings_of(
    request: types.SampleRequest, offer: Offer, end_ids: tuple[int, ...]
) -> SampleSettings:
    given, most = request.sampling_params, offer.config.max_samples
    if not 0 < request.num_samples <= most:
        raise UserError(
            f"num_samples is {request.num_samples}, and this server takes 1 to {most}. Send "
            "several requests, or raise serve.max_samples."
        )
    stops = [given.stop] if isinstance(given.stop, str) else list(given.stop or ())
    texts = [stop for stop in stops if isinstance(stop, str)]
    ids = [stop for stop in stops if isinstance(stop, int)]
    if len(stops) > MOST_STOPS or any(len(text) > LONGEST_STOP for text in texts):
        raise UserError(
            f"stop takes up to {MOST_STOPS} tokens, or texts of {LONGEST_STOP} characters."
        )
    never_stops = given.stop is not None and not stops
    recorded = TOP_LOG_PROBS if request.record_stability_info else 0
    return SampleSettings(
        n=request.num_samples,
        max_tokens=given.max_tokens,
        temperature=given.temperature,
        top_p=given.top_p,
        top_k=given.top_k,
        stop=texts,
        stop_ids=[] if never_stops else sorted({*ids, *end_ids}),
        # The session's own seeds would repeat after a restart.
        seed=secrets.randbits(63) if given.seed is None else given.seed,
        top_log_probs=max(request.topk_sample_logprobs, recorded),
    )
