"""Score a batch of episodes, and decide what a failed call means."""

import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from config.errors import StopError
from config.log import log
from config.schema import RewardConfig, RewardKwargsConfig
from config.secrets import SHORTEST_SECRET, redacted
from reward.function import Fields, Sample, read_result
from reward.pool import GIVEN_UP, RewardPool
from rollout.batch import Array, Batch, objects
from rollout.tokenizer import Tokenizer
from trainer.console.bars import bar
from trainer.data.examples import Example
from trainer.episodes.reward_arguments import RewardArguments

CAUSES_SHOWN = 10
BACK_OFF = 4
ModelScorer = Callable[[Sequence[Example], Sequence[str]], Array]


@dataclass
class Scorer:
    """A scorer that routes each episode to its agent's reward, the reward function or the reward model."""

    config: RewardConfig
    pool: RewardPool
    check_workers: Callable[[], None]
    model: ModelScorer | None = None
    needs_scores: bool = True
    _shown: set[str] = field(default_factory=set, init=False)

    def add_scores(
        self, batch: Batch, examples: Mapping[int, Example], tokenizer: Tokenizer, all_by_model: bool = False
    ) -> Batch:
        """Add `scores`, and the other fields as `extras`. A failed row has the score NaN and no trained token."""
        config = self.config
        fields = self._fields(
            batch, [examples[group_id] for group_id in batch.groups.tolist()], tokenizer, all_by_model
        )
        fallback = np.nan if config.failure_score is None else config.failure_score
        scores = np.array([row.get("score", fallback) for row in fields], dtype=np.float64)
        names = dict.fromkeys(["score", *(name for row in fields for name in row)])
        extras = {name: objects([_without_secrets(row.get(name)) for row in fields]) for name in names}
        if config.reward_manager.name == "dapo" and config.reward_kwargs.overlong_buffer_cfg.enable:
            penalty = overlong_penalty(batch.response_lengths, config.reward_kwargs)
            scores += penalty
            if config.reward_kwargs.overlong_buffer_cfg.log:
                extras |= {"overlong_reward": objects(penalty.tolist()), "overlong": objects((penalty < 0).tolist())}
        return batch.with_columns(scores=scores, mask=batch.mask & batch.spread(~np.isnan(scores)), extras=extras)

    def _fields(self, batch: Batch, examples: list[Example], tokenizer: Tokenizer, all_by_model: bool) -> list[Fields]:
        """Return each row's reward fields, which are empty if its call has failed."""
        fields = self._from_agents(batch, examples)
        styles = {row: example.style for row, example in enumerate(examples) if row not in fields}
        if all_by_model and self.model:
            styles = dict.fromkeys(styles, "model")
        by_rule = [row for row, style in styles.items() if style == "rule"]
        by_model = [row for row, style in styles.items() if style == "model"]
        self.pool.wait_until_ready()
        arguments = RewardArguments(batch, tokenizer, self.config, with_messages="messages" in self.pool.arguments)
        samples = [arguments.of(row, examples[row]) for row in by_rule]
        fields |= zip(by_rule, self._score_with_retries(samples), strict=True)
        if self.model and by_model:
            scores = self.model([examples[row] for row in by_model], batch.texts[by_model].tolist()).tolist()
            for row, score in zip(by_model, scores, strict=True):
                fields[row] = {"score": score, "reward_model": score} if math.isfinite(score) else {}
        return [fields.get(row, {"score": 0.0}) for row in range(len(examples))]

    def _from_agents(self, batch: Batch, examples: list[Example]) -> dict[int, Fields]:
        """Return the fields of the rows whose agent loop has returned a reward, or has failed."""
        names = ("score", "acc") if self.config.use_reward_loop else ("score",)
        results: dict[int, Fields | str] = {}
        for row, trace in enumerate([] if batch.traces is None else batch.traces):
            if trace.failure or trace.reward is not None:
                results[row] = trace.failure or read_result(trace.reward, names)
            elif examples[row].style == "none" and self.needs_scores:
                results[row] = "The agent loop returned no reward, and the row has no ground truth to score by."
        causes = [result for result in results.values() if isinstance(result, str)]
        for cause in causes:
            self._show_once(cause)
        if len(causes) > self.config.max_failure_ratio * len(batch):
            raise StopError(
                f"The agent loop failed on {len(causes)} of {len(batch)} episodes. Fix it, or raise "
                f"reward.max_failure_ratio. The first cause: {causes[0].splitlines()[-1]:.500}"
            )
        return {row: {} if isinstance(result, str) else result for row, result in results.items()}

    def _score_with_retries(self, samples: list[Sample]) -> list[Fields]:
        config, fields = self.config, [Fields() for _ in samples]
        failed, tolerated = dict.fromkeys(range(len(samples)), ""), config.max_failure_ratio * len(samples)
        for attempt in range(config.max_retries + 1):
            if attempt:
                seconds = config.retry_wait_s * BACK_OFF ** (attempt - 1)
                log.warning(
                    "%d of %d reward calls failed. Trying them again in %g s.", len(failed), len(samples), seconds
                )
                self._wait(seconds)
            # Until the last attempt, a retry may still mend any number of failures.
            is_last = attempt == config.max_retries
            results = self._call([samples[row] for row in failed], tolerated if is_last else len(samples))
            for row, result in zip(list(failed), results, strict=True):
                if isinstance(result, str):
                    failed[row] = result
                else:
                    fields[row] = result
                    del failed[row]
            if len(failed) <= tolerated:
                return fields
        cause = next(cause for cause in failed.values() if cause != GIVEN_UP)
        raise StopError(
            f"The reward function failed on {len(failed)} of {len(samples)} responses, also after {config.max_retries} "
            f"retries. Fix it, or raise reward.max_failure_ratio. "
            f"The first cause: {cause.splitlines()[-1]:.500}"
        )

    def _call(self, samples: list[Sample], tolerated: float) -> list[Fields | str]:
        def meanwhile(fraction: float) -> None:
            show(fraction)
            self.check_workers()

        with bar("scoring", recurs=True) as show:
            return self.pool.score(samples, meanwhile, self._show_once, tolerated)

    def _wait(self, seconds: float) -> None:
        pauses = math.ceil(seconds)
        for _ in range(pauses):
            time.sleep(seconds / pauses)
            self.check_workers()

    def _show_once(self, cause: str) -> None:
        # An exception's text often quotes the response, so the same place in the code counts as the same cause.
        kind = "".join(re.findall(r'File ".*", line \d+', cause)) or cause
        if kind not in self._shown and len(self._shown) < CAUSES_SHOWN:
            self._shown.add(kind)
            log.warning("A reward call failed; later ones like it are only counted in reward/failures.\n%.5000s", cause)


def _without_secrets(value: Any) -> Any:
    """Hide the secrets in a field, which may quote a judge's error with its URL or key."""
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return redacted(value) if isinstance(value, str) and len(value) >= SHORTEST_SECRET else value


def overlong_penalty(lengths: Array, config: RewardKwargsConfig) -> Array:
    """Return DAPO's penalty, which grows linearly over the last tokens before the length limit."""
    buffer = config.overlong_buffer_cfg
    return np.minimum(0, buffer.penalty_factor * (config.max_resp_len - buffer.len - lengths) / buffer.len)
