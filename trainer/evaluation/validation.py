"""Score the policy on held-out prompts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from config.schema import TrainerConfig
from rollout.batch import Array, Batch, as_numbers
from trainer.cluster.training_client import TrainingClient
from trainer.console.bars import bar
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.examples import TURNS
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import trace_metrics
from trainer.episodes.sampler import Sampler
from trainer.evaluation.pass_at_k import sizes_of_k
from trainer.monitoring.dumps import dump, records
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, mean_max_min

BOOTSTRAP_SAMPLES = 1000
IMAGE_PROMPTS_AT_ONCE = 1024


@dataclass
class RolloutValidator:
    """A validator that samples responses to the held-out prompts, and reports their scores under verl's names."""

    config: TrainerConfig
    sampler: Sampler
    prompts: PromptSet
    loggers: LoggerGroup
    always_runs_at_end = False

    def run(self, step: int) -> Metrics:
        config, prompts, sampling, meter = self.config, self.prompts, self.sampler.settings.rollout.val_kwargs, Meter()
        if not len(prompts):
            return {}
        parts = in_parts(prompts, len(prompts))
        batch = Batch.concat(self.sampler.sample(prompts, part, sampling, meter).without_images() for part in parts)
        if config.validation_data_dir:
            pairs = zip(records(batch, prompts, step=step), batch.scores, strict=True)
            dump((record | {"reward": score} for record, score in pairs), config.validation_data_dir, step)
        if config.log_val_generations:  # The rows are the same each time, so that they can be followed.
            chosen = np.random.default_rng(0).permutation(len(batch))[: config.log_val_generations]
            self.loggers.log_samples(step, list(records(batch.take(chosen), prompts, step=step)))
        metrics = validation_metrics(batch, [prompts[row].data_source for row in range(len(prompts))], sampling.n)
        metrics |= mean_max_min("val-aux/num_turns", np.array([TURNS]))
        if batch.traces is not None:
            metrics |= trace_metrics(batch.traces, "val-aux/")
        return metrics | {"val-aux/reward/failures": meter["reward/failures"]}


@dataclass
class LossValidator:
    """A validator that reports SFT's loss, as the mean over all trained tokens of the held-out rows."""

    client: TrainingClient
    rows: DemonstrationSet
    batch_size: int
    always_runs_at_end = True

    def run(self, step: int) -> Metrics:
        loss = tokens = 0.0
        rows = range(len(self.rows))
        with bar("validation", recurs=True) as show:
            for start in rows[:: self.batch_size]:
                self.client.stop.check()
                show(start / len(rows))
                batch = self.rows.batch(list(rows[start : start + self.batch_size]))
                if batch.trainable.any():
                    loss -= self.client.add_old_log_probs(batch.where(batch.trainable)).old_log_probs.sum(dtype=float)
                    tokens += batch.mask.sum()
        return {"val/loss": loss / tokens} if tokens else {}


Validator = RolloutValidator | LossValidator


def in_parts(prompts: PromptSet, size: int) -> list[dict[int, int]]:
    """Split all rows into parts of at most `size`. A row's number is also its group's id."""
    rows = range(len(prompts))
    if prompts.store.has_images:
        size = min(size, IMAGE_PROMPTS_AT_ONCE)
    return [{row: row for row in rows[start : start + size]} for start in rows[::size]]


def validation_metrics(batch: Batch, sources: list[str], n: int) -> Metrics:
    """Take statistics over each prompt's `n` consecutive rows, and average them over a data source's prompts."""
    columns = {name: as_numbers(column) for name, column in batch.extras.items() if name != "pred"}
    columns["reward"] = batch.scores
    answers = batch.extras.get("pred", np.full(len(batch), None)).reshape(-1, n)
    by_source: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, column in columns.items():
        for source, values, predictions in zip(sources, column.reshape(-1, n), answers, strict=True):
            known = np.isfinite(values)
            if known.any():
                for statistic, value in _statistics(values[known], predictions[known], n):
                    by_source[source, name][statistic].append(value)
    metrics = {}
    for (source, name), statistics in by_source.items():
        is_core = name == ("acc" if (source, "acc") in by_source else "reward")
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
    """Pick k samples with replacement, as in verl, so that the curves can be compared."""
    return np.random.default_rng(42).integers(samples, size=(BOOTSTRAP_SAMPLES, k))


def _majority(picks: Array, votes: Array) -> Array:
    """Return, for each bootstrap sample, the first of its picks that has the commonest answer."""
    samples = np.arange(len(picks))
    ballots = votes[picks] + len(votes) * samples[:, None]
    return picks[samples, np.bincount(ballots.ravel())[ballots].argmax(1)]
