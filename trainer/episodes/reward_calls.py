"""Call the reward function, retry what fails, and blame either the response or an outage.

An error need not say which it is. So the function is also given controls: responses that it has
scored before. A failure is the response's own if it recurs while all controls are scored, both
before and after.
"""

import math
import re
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

import numpy as np

from config.failures import Failure
from config.log import log
from config.schema import RewardConfig
from reward.client import GIVEN_UP, RewardClient
from reward.function import Result, Sample
from trainer.console.bars import bar
from trainer.episodes.reward_arguments import RewardArguments, made_up_sample

CAUSES_SHOWN = 10
CHECK_INTERVAL_S = 1.0
CONTROLS = 8
"""A function may ask its judge about only some responses, so each data source keeps this many, of
all scores."""
T = TypeVar("T")
Calls = dict[int, Future[Result]]
"""The reward function's first call for some episodes, by their rows."""


class RewardCalls:
    """The driver's use of a reward client.

    `check_workers` raises if the wait has become pointless.
    """

    def __init__(
        self, config: RewardConfig, reward_client: RewardClient, check_workers: Callable[[], None]
    ) -> None:
        self._config = config
        self._reward_client = reward_client
        self._check_workers = check_workers
        self._controls: dict[str, list[tuple[float, Sample]]] = {}
        """The controls of each data source, with their scores."""
        self._shown: set[str] = set()

    def begin(self, samples: list[Sample]) -> list[Future[Result]]:
        """Start on samples, beside any others."""
        return self._showing_failures(self._reward_client.submit(samples))

    def finish(
        self, rows: list[int], arguments: RewardArguments, begun: Calls, tolerated: float
    ) -> dict[int, Result]:
        """Return each row's fields, or a failure with its kind.

        Retries wait while over `tolerated` meet an outage.
        """
        earlier_splits = self._reward_client.splits
        first = self._call([row for row in rows if row not in begun], arguments, begun)
        sources = {row: arguments.examples[row].data_source for row in rows}
        of_new_sources = {row: first[row] for row in rows if sources[row] not in self._controls}
        self._keep_controls(of_new_sources, arguments)
        results = self._with_retries(first, arguments, tolerated)
        # During an outage, only the responses that need no judge are scored, and those would be
        # poor controls.
        down = {sources[row] for row, result in results.items() if not is_answer(result)}
        of_working_sources = {row: results[row] for row in rows if sources[row] not in down}
        self._keep_controls(of_working_sources, arguments)
        if self._reward_client.splits > earlier_splits:
            # The function may compare responses, so the sound ones must meet in one call again.
            sound = [row for row in rows if isinstance(results[row], dict)]
            together = self._call(sound, arguments, {})
            results |= {row: result for row, result in together.items() if isinstance(result, dict)}
        return results

    def _with_retries(
        self, results: dict[int, Result], arguments: RewardArguments, tolerated: float
    ) -> dict[int, Result]:
        """Retry failed calls while that mends any or an outage lasts, and give each its kind."""
        sources = {row: arguments.examples[row].data_source for row in results}
        working: set[str] = set()
        has_mended_any = True
        for retry in range(self._config.max_retries + 1):
            failures = {row: one for row, one in results.items() if isinstance(one, Failure)}
            failed = {row: one for row, one in failures.items() if one.kind != "policy"}
            unexplained = {sources[row]: row for row, failure in failed.items() if not failure.kind}
            worked_before, working = working, self._working_sources(unexplained, arguments)
            outages = {row for row in failed if failed[row].kind or sources[row] not in working}
            is_widespread = len(outages) > tolerated
            is_settled = working <= worked_before and not (has_mended_any or is_widespread)
            if not failed or is_settled or retry == self._config.max_retries:
                break
            if is_widespread:
                self._wait(self._config.wait_before(retry), f"{len(outages)} of {len(results)}")
            again = self._call(list(failed), arguments, {})
            has_mended_any = any(isinstance(result, dict) for result in again.values())
            # A retry holds only the slow responses, so it is soon given up. Their own timeouts then
            # stand.
            results = results | {row: result for row, result in again.items() if result != GIVEN_UP}
        if retry:  # A source that works only now may have been down during the last retry.
            outages.update(row for row in failed if sources[row] not in worked_before)
        return results | {
            row: Failure(cause, "infrastructure" if row in outages else "policy")
            for row, cause in failed.items()
        }

    def show_once(self, subject: str, cause: str, like: str = "") -> None:
        """Log a failure, unless one like it has been logged. `like` may name its kind."""
        # An exception's text often quotes the response, so the same place in the code counts as the
        # same cause.
        place = like or "".join(re.findall(r'File ".*", line \d+', cause)) or cause
        if place not in self._shown and len(self._shown) < CAUSES_SHOWN:
            self._shown.add(place)
            log.warning(
                f"{subject} failed; later ones like it are only counted in reward/failures.\n"
                f"{cause:.5000}"
            )

    def _call(self, rows: list[int], arguments: RewardArguments, begun: Calls) -> dict[int, Result]:
        """Score these rows, and wait for them and for those that have `begun`."""
        futures = self._showing_failures(self._submit([arguments.of(row) for row in rows]))
        return self._results(begun | dict(zip(rows, futures, strict=True)))

    def _keep_controls(self, results: dict[int, Result], arguments: RewardArguments) -> None:
        scored: dict[str, list[tuple[float, int]]] = defaultdict(list)
        for row, result in results.items():
            if isinstance(result, dict):
                scored[arguments.examples[row].data_source].append((result["score"], row))
        for source, rows in scored.items():
            new = [(score, arguments.of(row)) for score, row in _spread_over_scores(rows)]
            self._controls[source] = _spread_over_scores([*new, *self._controls.get(source, ())])

    def _working_sources(self, failed_rows: dict[str, int], arguments: RewardArguments) -> set[str]:
        """Return those of these data sources whose controls the function can score now."""
        controls: list[Sample] = []
        for source, row in failed_rows.items():
            if source in self._controls:
                controls += [sample for _, sample in self._controls[source]]
            elif self._config.failure_score is None:
                # With one, the user expects it to fail on most text.
                controls.append(made_up_sample(arguments.examples[row]))
        results = self._results(dict(enumerate(self._submit(controls))))
        failed = [controls[index] for index, result in results.items() if not is_answer(result)]
        return failed_rows.keys() - {control["data_source"] for control in failed}

    def _submit(self, samples: list[Sample]) -> list[Future[Result]]:
        return self._reward_client.submit(samples, is_batch=True) if samples else []

    def _results(self, calls: Calls) -> dict[int, Result]:
        if pending := {future for future in calls.values() if not future.done()}:
            with bar("scoring", recurs=True) as show:
                while pending := wait(pending, CHECK_INTERVAL_S).not_done:
                    show(1 - len(pending) / len(calls))
                    self._check_workers()
        return {row: future.result() for row, future in calls.items()}

    def _showing_failures(self, futures: list[Future[Result]]) -> list[Future[Result]]:
        """Have each new kind of failure shown as soon as it happens."""

        def show(future: Future[Result]) -> None:
            result = future.exception() or future.result()
            if isinstance(result, Failure) and result != GIVEN_UP:
                self.show_once("A reward call", result)

        for future in futures:
            future.add_done_callback(show)
        return futures

    def _wait(self, seconds: float, count: str) -> None:
        log.warning("%s reward calls failed. Trying them again in %g s.", count, seconds)
        pauses = math.ceil(seconds)
        for _ in range(pauses):
            time.sleep(seconds / pauses)
            self._check_workers()


def _spread_over_scores(scored: list[tuple[float, T]]) -> list[tuple[float, T]]:
    """Return a few of the items, evenly spaced from the lowest score to the highest."""
    ordered = sorted(scored, key=lambda item: item[0])
    places = np.linspace(0, len(ordered) - 1, min(CONTROLS, len(ordered))).round().astype(int)
    return [ordered[place] for place in places]


def is_answer(result: Result) -> bool:
    """Return whether the function has judged a response, if only by blaming the policy."""
    return isinstance(result, dict) or result.kind == "policy"
