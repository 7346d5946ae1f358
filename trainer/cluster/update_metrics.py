"""The metrics of a model's update: its losses, its speed, and what became of its tokens."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from rollout.batch import Array, Batch
from trainer.cluster.micro_batches import planned_tokens, row_tokens
from trainer.monitoring.metrics import Metrics
from workers.experts.routing import RoutingCounts
from workers.models.info import ModelInfo
from workers.optim.learner import UpdateReport


@dataclass(frozen=True)
class Pass:
    """What one `forward_backward` has computed."""

    rows: Batch
    """The rows, with the columns that were asked for."""
    tokens_by_rank: Array
    packed_tokens: int
    """The tokens of the rows, with each shared prefix counted once."""


class UpdateTally:
    """The work of an update that is under way."""

    def __init__(self, name: str, info: ModelInfo, peak_flops: float) -> None:
        self._name = name
        self._info = info
        self._peak_flops = peak_flops
        self._start = time.perf_counter()
        self._flops = 0.0
        self._planned_tokens = self._packed_tokens = 0

    def add(self, rows: Batch, work: list[list[Batch]], packed_tokens: int) -> Pass:
        """Count a pass, in which each rank has had these micro-batches."""
        self._flops += self._info.update_flops(rows)
        self._planned_tokens += planned_tokens(rows)
        self._packed_tokens += packed_tokens
        by_rank = [sum(int(row_tokens(part).sum()) for part in parts) for parts in work]
        return Pass(rows, np.array(by_rank), packed_tokens)

    def metrics(self, reports: list[UpdateReport], lr: float) -> Metrics:
        """Return the metrics so far, given each rank's report."""
        routing = sum((report.routing for report in reports), RoutingCounts())
        own = _summed(reports[:: self._info.sequence_ranks]) | _routing_metrics(routing)
        metrics = {f"{self._name}/{name}": value for name, value in own.items()}
        # The count of FLOPs shares only prompts, and the workers share other prefixes too.
        flops = self._flops * min(1, self._packed_tokens / max(1, self._planned_tokens))
        seconds = time.perf_counter() - self._start
        return metrics | {
            f"{self._name}/lr": lr,
            f"perf/mfu/{self._name}": flops / seconds / self._peak_flops,
            f"perf/tflop/{self._name}": flops / 1e12,
        }


def _summed(reports: list[UpdateReport]) -> Metrics:
    """Average the loss terms over the optimizer steps, and the other sums over the tokens."""
    norms = reports[0].grad_norms
    finite = [norm for norm in norms if math.isfinite(norm)]
    metrics = {
        "grad_norm": float(np.mean(finite or norms)),
        "skipped_updates": len(norms) - len(finite),
    }
    if scale := reports[0].loss_scale:
        metrics |= {"loss_scale": scale, "overflows": reports[0].overflows}
    tokens = max(1, sum(report.tokens for report in reports))
    for report in reports:
        for terms, divisor in ((report.loss_terms, len(norms)), (report.token_sums, tokens)):
            for name, value in terms.items():
                metrics[name] = metrics.get(name, 0) + value / divisor
    return metrics


def _routing_metrics(counts: RoutingCounts) -> Metrics:
    """Describe the experts' load, and what replay has changed. A dense model has no experts."""
    if not (choices := np.sum(counts.load)):
        return {}
    imbalance = counts.load.max(axis=1) / counts.load.mean(axis=1)
    metrics = {
        "experts/load_imbalance/mean": imbalance.mean(),
        "experts/load_imbalance/max": imbalance.max(),
        "experts/idle_ratio": (counts.load == 0).mean(),
    }
    if counts.replayed:
        metrics["router_replay/replayed_ratio"] = counts.replayed / choices
        metrics["router_replay/differing_ratio"] = counts.differing / counts.replayed
    return metrics


def balance_metrics(batch: Batch, passes: Collection[Pass]) -> Metrics:
    """Compare the tokens per rank with what they would be if the rows were split in their order."""
    balanced = np.sum([one.tokens_by_rank for one in passes], axis=0)
    plain = [int(tokens.sum()) for tokens in np.array_split(row_tokens(batch), len(balanced))]
    return {
        "global_seqlen/min": min(plain),
        "global_seqlen/max": max(plain),
        "global_seqlen/minmax_diff": max(plain) - min(plain),
        "global_seqlen/balanced_min": int(balanced.min()),
        "global_seqlen/balanced_max": int(balanced.max()),
        "global_seqlen/mean": sum(plain) / len(plain),
    }


def token_metrics(batch: Batch, passes: Collection[Pass]) -> Metrics:
    """Account for the tokens that the batch would have with a padded row for each branch."""
    real = int(batch.unshared_lengths.sum())
    padded = len(batch) * (batch.prompt_lengths.max() + batch.lengths.max())
    if batch.has_branches:
        lengths = [
            len(branch.inherited) + branch.end - branch.start + prompt * branch.sees_prompt
            for branches, prompt in zip(batch.branches(), batch.prompt_lengths, strict=True)
            for branch in branches
        ]
        padded = len(lengths) * max(lengths)
    needed = sum(int(one.rows.unshared_lengths.sum()) for one in passes)
    computed = sum(one.packed_tokens for one in passes)
    return {
        "update_tokens/padding": int(padded) - real,
        "update_tokens/skipped": real - needed,
        "update_tokens/shared": needed - computed,
        "update_tokens/computed": computed,
    }
