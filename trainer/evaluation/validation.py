"""Score the policy on held-out prompts."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache

import numpy as np

from config.schema import Config
from rollout.batch import Array, Batch, as_numbers
from trainer.cluster.generator import Generator
from trainer.data.examples import TURNS
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.episodes.environment import Environment
from trainer.episodes.failed_episodes import UNSAMPLED, failure_metrics, kinds_of, of_kind
from trainer.episodes.statistics import trace_metrics
from trainer.evaluation.pass_at_k import are_right, pass_at_k, sizes_of_k
from trainer.judge.costs import judge_costs
from trainer.monitoring.dumps import writing
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, mean_max_min
from trainer.monitoring.recorder import Recorder

BOOTSTRAP_SAMPLES = 1000
IMAGE_PROMPTS_AT_ONCE = 1024
MAIN_FIELDS = ("reward", "score", "acc")
MEAN = "val-core/mean"


def held_out(
    environments: Mapping[str, Environment], rows: MixedRows, config: Config
) -> dict[str, Environment]:
    """Return the environments that have validation rows, with those and their way of sampling."""
    return {
        name: environments[name].for_evaluation(own, config.by_environment[name].rollout.val_kwargs)
        for name, own in rows.by_environment.items()
        if len(own)
    }


def validate_by_sampling(
    environments: Mapping[str, Environment],
    generator: Generator,
    step: int,
    logged_samples: int,
    recorder: Recorder,
    loggers: LoggerGroup,
    lowest: dict[str, Metrics],
) -> Metrics:
    """Sample the held-out prompts, and report their scores under verl's names."""
    if not environments:
        return {}
    batches = {name: _sampled(own, generator) for name, own in environments.items()}
    recorder.keep_validation(list(batches.values()), step)
    # The rows are the same each time, so that they can be followed.
    if count := math.ceil(logged_samples / len(batches)):
        chosen = (
            batch.take(np.random.default_rng(0).permutation(len(batch))[:count])
            for batch in batches.values()
        )
        with writing("The samples of trainer.log_val_generations"):
            records = [one for own in chosen for one in recorder.validation.records(own, step=step)]
            loggers.log_samples(step, records)
    metrics = mean_max_min("val-aux/num_turns", np.array([TURNS]))
    for name, batch in batches.items():
        metrics = _score_metrics(environments[name], batch, lowest) | metrics
    whole = Batch.concat(batches.values())
    failures = failure_metrics(kinds_of(whole))
    metrics |= trace_metrics(whole, "val-aux/") | judge_costs(whole, "val-aux/")
    metrics |= {f"val-aux/{name}": count for name, count in failures.items()}
    return metrics if "" in environments else metrics | _mean_over(environments, metrics)


def _sampled(environment: Environment, generator: Generator) -> Batch:
    parts = in_parts(environment.rows, len(environment.rows))
    return Batch.concat(
        environment.sample(generator, part, Meter()).without_images() for part in parts
    )


def _score_metrics(environment: Environment, batch: Batch, lowest: dict[str, Metrics]) -> Metrics:
    """Return the metrics of each data source, and in a run of several those of the environment."""
    prompts, name = environment.rows, environment.rows.membership.name
    sources = [prompts[row].data_source for row in range(len(prompts))]
    groupings = [[name] * len(sources)] if name else [sources]
    if name and len(set(sources)) > 1:
        groupings.append([f"{name}/{source}" for source in sources])
    right = are_right(batch, environment.rewards.config)
    metrics: Metrics = {}
    for names in groupings:
        metrics |= validation_metrics(batch, names, environment.group_size, right, lowest)
    return metrics


def _mean_over(environments: Mapping[str, Environment], metrics: Metrics) -> Metrics:
    """Return the plain mean of the environments' main metrics, however many rows each has."""
    values = []
    for name, environment in environments.items():
        mean = f"mean@{environment.group_size}"
        names = (f"val-core/{name}/{field}/{mean}" for field in ("acc", "reward"))
        values += [metrics[key] for key in names if key in metrics][:1]
    return {MEAN: float(np.mean(values))} if values else {}


def in_parts(prompts: PromptSet, size: int) -> list[dict[int, int]]:
    """Split all rows into parts of at most `size`. A row's number is also its group's id."""
    rows = range(len(prompts))
    if prompts.store.has_images:
        size = min(size, IMAGE_PROMPTS_AT_ONCE)
    return [{row: row for row in rows[start : start + size]} for start in rows[::size]]


def validation_metrics(
    batch: Batch, sources: list[str], n: int, right: Array, lowest: dict[str, Metrics]
) -> Metrics:
    """Take statistics over each prompt's `n` consecutive rows, and average them by data source.

    `right` says which rows count as right in pass@k. `lowest` keeps each source's lowest values
    from one validation to the next.
    """
    columns = {name: as_numbers(column) for name, column in batch.extras.items() if name != "pred"}
    columns["reward"] = batch.scores
    answers = batch.extras.get("pred", np.full(len(batch), None))
    has_failed, was_sampled = of_kind(batch, "policy", "infrastructure"), ~of_kind(batch, UNSAMPLED)
    rows_by_source: dict[str, list[Array]] = defaultdict(list)
    for source, rows in zip(sources, np.arange(len(batch)).reshape(-1, n), strict=True):
        rows_by_source[source].append(rows)
    headlines = {f"{statistic}@{n}" for statistic in ("mean", "best", "maj", "pass")}
    metrics = {}
    for source, listed in rows_by_source.items():
        rows = np.array(listed)  # [prompts, n]
        own_columns = {name: column[rows] for name, column in columns.items()}
        fields = _with_failures(own_columns, has_failed[rows], lowest.setdefault(source, {}))
        core = "acc" if "acc" in fields else "reward"
        statistics = {name: _averages(values, answers[rows], n) for name, values in fields.items()}
        if core in statistics:
            statistics[core] |= _pass_rates(right[rows][was_sampled[rows].all(axis=1)], n)
        for name, averages in statistics.items():
            is_core = name == core or (name == "reward" and has_failed[rows].all())
            for statistic, value in averages.items():
                section = "core" if is_core and statistic.partition("/")[0] in headlines else "aux"
                metrics[f"val-{section}/{source}/{name}/{statistic}"] = value
    return metrics


def _with_failures(
    columns: dict[str, Array], has_failed: Array, lowest: Metrics
) -> dict[str, Array]:
    """Return the numeric fields of one data source, in which a failed episode counts as 0.

    Where scores are negative, it gets the `lowest` so far instead, or failing would look better
    than being wrong.
    """
    # Nothing shows which fields the source has, and `trainer.best_metric` may name either.
    if has_failed.all():
        return {name: np.full(has_failed.shape, lowest.get(name, 0.0)) for name in MAIN_FIELDS}
    fields = {}
    for name, values in columns.items():
        if len(finished := values[np.isfinite(values) & ~has_failed]):
            if name in MAIN_FIELDS:
                lowest[name] = finished.min(initial=lowest.get(name, 0))
            fields[name] = np.where(has_failed, lowest.get(name, 0), values)
    return fields


def _averages(values: Array, answers: Array, n: int) -> Metrics:
    """Return the mean over prompts of each statistic. The arguments have the shape [prompts, n]."""
    per_prompt: dict[str, list[float]] = defaultdict(list)
    # A prompt without any answer has lost its vote, and must not leave the mean.
    has_votes = any(answer is not None for answer in answers.flat)
    for own, own_answers in zip(values, answers, strict=True):
        if (known := np.isfinite(own)).any():
            for statistic, value in _statistics(own[known], own_answers[known], n, has_votes):
                per_prompt[statistic].append(value)
    return {statistic: float(np.mean(each)) for statistic, each in per_prompt.items()}


def _pass_rates(right: Array, n: int) -> Metrics:
    """Return the exact chances that any, and that all, of k samples are right."""
    rates = {}
    for k in sizes_of_k(n) if n > 1 and len(right) else ():
        rates[f"pass@{k}"] = pass_at_k(right.sum(axis=1), n, k).value
        rates[f"all@{k}"] = 1 - pass_at_k((~right).sum(axis=1), n, k).value
    return rates


def _statistics(
    values: Array, answers: Array, n: int, has_votes: bool
) -> Iterator[tuple[str, float]]:
    yield f"mean@{n}", values.mean()
    if n == 1:
        return
    yield f"std@{n}", values.std()
    votes = np.unique([str(answer) for answer in answers], return_inverse=True)[1]
    has_answer = np.array([answer is not None for answer in answers])
    for k in sizes_of_k(n)[1:]:
        picks = _bootstrap(len(values), k)
        outcomes = {"best": values[picks].max(1), "worst": values[picks].min(1)}
        if has_votes:
            outcomes["maj"] = values[_majority(picks, votes, has_answer)]
        for name, outcome in outcomes.items():
            yield f"{name}@{k}/mean", outcome.mean()
            yield f"{name}@{k}/std", outcome.std()


@cache
def _bootstrap(samples: int, k: int) -> Array:
    """Pick k samples with replacement, as in verl, so that the curves can be compared."""
    return np.random.default_rng(42).integers(samples, size=(BOOTSTRAP_SAMPLES, k))


def _majority(picks: Array, votes: Array, has_answer: Array) -> Array:
    """Return, for each bootstrap sample, the first of its picks that has the commonest answer."""
    samples = np.arange(len(picks))
    ballots = votes[picks] + len(votes) * samples[:, None]
    return picks[samples, (np.bincount(ballots.ravel())[ballots] * has_answer[picks]).argmax(1)]
