"""Score the policy on held-out prompts."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache

import numpy as np

from config.schema import Config
from rollout.batch import Array, Batch
from trainer.data.examples import TURNS
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import trace_metrics
from trainer.episodes.sampler import Sampler
from trainer.evaluation.pass_at_k import sizes_of_k
from trainer.monitoring.dumps import dump, records
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, as_numbers, spread

BOOTSTRAP_DRAWS = 1000
IMAGE_PROMPTS_AT_ONCE = 1024
"""In prompts."""


class Validator:
    def __init__(self, config: Config, sampler: Sampler, prompts: PromptSet, loggers: LoggerGroup) -> None:
        self._config = config
        self._sampler = sampler
        self._prompts = prompts
        self._loggers = loggers

    def run(self, step: int) -> Metrics:
        prompts, trainer, how, meter = self._prompts, self._config.trainer, self._config.rollout.val_kwargs, Meter()
        if not len(prompts):
            return {}
        parts = in_parts(prompts, len(prompts))
        batch = Batch.concat(self._sampler.sample(prompts, part, how, meter).without_images() for part in parts)
        if trainer.validation_data_dir:
            rewarded = (
                record | {"reward": score}
                for record, score in zip(records(batch, prompts, step=step), batch.scores, strict=True)
            )
            dump(rewarded, trainer.validation_data_dir, step)
        if trainer.log_val_generations:  # The same rows each time, so that they can be followed.
            chosen = np.random.default_rng(0).permutation(len(batch))[: trainer.log_val_generations]
            self._loggers.log_samples(step, list(records(batch.take(chosen), prompts, step=step)))
        metrics = validation_metrics(batch, [prompts[row].data_source for row in range(len(prompts))], how.n)
        return (
            metrics
            | spread("val-aux/num_turns", np.array([TURNS]))
            | ({} if batch.traces is None else trace_metrics(batch.traces, "val-aux/"))
            | {"val-aux/reward/failures": meter["reward/failures"]}
        )


def in_parts(prompts: PromptSet, size: int) -> list[dict[int, int]]:
    """All rows by draw, at most `size` at a time."""
    rows, size = range(len(prompts)), min(size, IMAGE_PROMPTS_AT_ONCE) if prompts.store.has_images else size
    return [{row: row for row in rows[start : start + size]} for start in rows[::size]]


def validation_metrics(batch: Batch, sources: list[str], n: int) -> Metrics:
    """Each prompt has `n` rows in a run. Statistics are taken per prompt, and averaged over a source's prompts."""
    columns = {name: as_numbers(column) for name, column in batch.extras.items() if name != "pred"} | {
        "reward": batch.scores
    }
    answers = batch.extras.get("pred", np.full(len(batch), None)).reshape(-1, n)
    found: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, column in columns.items():
        for source, values, own_answers in zip(sources, column.reshape(-1, n), answers, strict=True):
            known = np.isfinite(values)
            for statistic, value in _statistics(values[known], own_answers[known], n) if known.any() else ():
                found[source, name][statistic].append(value)
    metrics = {}
    for (source, name), statistics in found.items():
        is_core = name == ("acc" if (source, "acc") in found else "reward")
        for statistic, per_prompt in statistics.items():
            headline = is_core and statistic.partition("/")[0] in (f"mean@{n}", f"best@{n}", f"maj@{n}")
            metrics[f"val-{'core' if headline else 'aux'}/{source}/{name}/{statistic}"] = float(np.mean(per_prompt))
    return metrics


def _statistics(values: Array, answers: Array, n: int) -> Iterator[tuple[str, float]]:
    yield f"mean@{n}", values.mean()
    if n == 1:
        return
    yield f"std@{n}", values.std()
    votes = np.unique([str(answer) for answer in answers], return_inverse=True)[1]
    for k in sizes_of_k(n)[1:]:
        picks = _bootstrap(len(values), k)
        outcomes = {"best": values[picks].max(1), "worst": values[picks].min(1)}
        if any(answer is not None for answer in answers):
            outcomes["maj"] = values[_majority(picks, votes)]
        for name, outcome in outcomes.items():
            yield f"{name}@{k}/mean", outcome.mean()
            yield f"{name}@{k}/std", outcome.std()


@cache
def _bootstrap(samples: int, k: int) -> Array:
    """With replacement, as in verl, so that the curves can be compared."""
    return np.random.default_rng(42).integers(samples, size=(BOOTSTRAP_DRAWS, k))


def _majority(picks: Array, votes: Array) -> Array:
    """For each draw, the first of its picks that has the commonest answer."""
    draws = np.arange(len(picks))
    ballots = votes[picks] + len(votes) * draws[:, None]
    return picks[draws, np.bincount(ballots.ravel())[ballots].argmax(1)]
