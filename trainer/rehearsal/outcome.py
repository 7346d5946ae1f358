"""What a rehearsal proved, as a Markdown table that can go into a bug report."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from config.schema import Config
from config.secrets import redacted
from trainer.monitoring.health import SKIPPED_UPDATES, STALENESS
from trainer.rehearsal.journal import STAGES, Entry
from workers.runtime.device import GIB
from workers.runtime.node import listed_versions

GAP_METRIC = "rollout_corr/log_prob_abs_diff"
# With a tiny model, rounding to bf16 gives a gap below 0.01, and weights that are one step stale
# give above 0.1.
MAX_GAP = 0.04
ENGINE_METHODS = ("start_engine", "sync_weights", "generate")


class Row(NamedTuple):
    """One row of the table: a stage, its result, and how long its first call took."""

    stage: str
    result: Literal["pass", "fail", "not run", ""]
    seconds: float | None
    detail: str


@dataclass(frozen=True)
class Outcome:
    """A finished rehearsal: its config, rank 0's journal, each step's metrics and any error."""

    config: Config
    journal: list[Entry]
    metrics: list[dict[str, Any]]
    error: str | None

    def rows(self) -> Iterator[Row]:
        """Yield a row for each stage, which says whether it passed, failed or never ran."""
        yield Row("versions", "", None, listed_versions())
        # The trainer and a separate replica write to one journal, so the unfinished call need not
        # be the last entry.
        finished = [entry for entry in self.journal if entry.seconds is not None]
        open_calls = Counter(entry.method for entry in self.journal if entry.seconds is None)
        open_calls -= Counter(entry.method for entry in finished)
        unfinished = [entry.method for entry in self.journal if entry.method in open_calls]
        failed_in = unfinished[-1] if self.error and unfinished else ""
        for method, stage in STAGES.items():
            if method in ENGINE_METHODS and not self.config.needs_engine:
                continue
            calls = [entry for entry in finished if entry.method == method]
            if method == failed_in:
                yield Row(stage, "fail", None, self.error or "")
            elif not calls:
                yield Row(stage, "not run", None, "")
            else:
                has_passed, detail = self._judge(method, calls)
                yield Row(stage, "pass" if has_passed else "fail", calls[0].seconds, detail)
                if method == "start_engine":
                    yield self._sleep_row(calls[0].details["freed"])
        if self.error and not failed_in:
            yield Row("other", "fail", None, self.error)

    def series(self, name: str) -> list[float]:
        """Return a metric's values from all the steps that logged it."""
        return [step[name] for step in self.metrics if name in step]

    def _judge(self, method: str, calls: list[Entry]) -> tuple[bool, str]:
        """Return whether a stage passed, judging by its completed calls, and the detail to show."""
        trainer, details = self.config.trainer, calls[-1].details
        if method == "connect":
            layout = f"{trainer.nnodes} node(s) x {trainer.n_gpus_per_node} {details['device']}"
            if self.config.has_separate_engines:
                layout += f" and {self.config.rollout.devices} to generate"
            return True, f"{layout}, {details['precision']}, launcher {trainer.launcher}"
        if method == "start_engine":
            name = "vLLM" if details["engine"] == "vllm" else "the built-in engine"
            return True, f"{name}, tensor parallel {self.config.rollout.tensor_model_parallel_size}"
        if method == "load_models":
            kernel = details["kernel"]
            return True, f"packed on the {kernel} kernel" if kernel else "one row at a time"
        if method == "sync_weights":
            return self._judge_sync()
        if method == "forward_backward":
            names = {name for step in self.metrics for name in step if SKIPPED_UPDATES.match(name)}
            if any(any(self.series(name)) for name in names):
                return False, "a gradient was not finite: check the loss and the rewards"
            steps = len(self.series("training/global_step"))
            return True, f"{steps} steps, {'compiled' if details['compiled'] else 'eager'}"
        if method == "finish_checkpoint":
            is_complete = all(call.details["is_complete"] for call in calls)
            return is_complete, "" if is_complete else "a checkpoint could not be written"
        return True, ""

    def _judge_sync(self) -> tuple[bool, str]:
        # A step that has tokens of older weights shows nothing.
        gaps = [
            step[GAP_METRIC]
            for step in self.metrics
            if GAP_METRIC in step and not step.get(STALENESS)
        ]
        if not gaps:
            return True, "not compared with the trainer"
        limit = MAX_GAP / min(self.config.rollout.temperature, 1)
        shown = ", ".join(f"{gap:.2g}" for gap in gaps)
        if all(gap < limit for gap in gaps):
            return True, f"log-probs differ from the trainer's by {shown}"
        return (
            False,
            f"the engine does not sample from the trainer's weights: log-probs differ by {shown}",
        )

    def _sleep_row(self, freed: float) -> Row:
        row = Row("engine sleep", "not run", None, "an engine with its own devices never sleeps")
        if self.config.has_separate_engines:
            return row
        if self.config.trainer.device != "cuda" or not self.config.rollout.free_cache_engine:
            return row._replace(detail="it frees memory only on a GPU, with free_cache_engine")
        return Row(row.stage, "pass" if freed else "fail", None, f"it freed {freed / GIB:.2f} GiB")


def table(rows: list[Row]) -> Iterator[str]:
    """Yield the lines of the Markdown table, with credentials in URLs hidden."""
    yield f"| {'Stage':12} | {'Result':7} | Seconds | Detail |"
    yield f"|{'-' * 14}|{'-' * 9}|{'-' * 9}|--------|"
    for row in rows:
        detail = redacted(row.detail).replace("|", "\\|")
        seconds = "" if row.seconds is None else f"{row.seconds:.1f}"
        yield f"| {row.stage:12} | {row.result:7} | {seconds:>7} | {detail:.400} |"
