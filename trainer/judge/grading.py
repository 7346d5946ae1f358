"""Turn responses into scores, and decide whose fault it is where the judge gives none.

- If a group gets no verdict, each response is graded alone, so that one cannot take the rest along.
- A response that the server refuses, while it takes the same row with another, is a loss. The
  policy could otherwise overflow the judge's context, or trip its filter, to escape a bad grade.
- Any other lack of a verdict leaves the episode out. It never becomes a score.
"""

import asyncio
from collections import Counter
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from config.errors import StopError
from config.failures import Failure, Kind
from config.log import warn_once
from config.schema import JUDGE, JudgeConfig, RequestConfig
from reward.function import Fields, Result
from trainer.judge.cases import Case, Criterion
from trainer.judge.client import JudgeClient, UnreadableError
from trainer.judge.costs import SHORTENED, SPLIT_GROUPS
from trainer.judge.form import Form, Grade
from trainer.judge.responses import ANSWER, Response, Turn, has_answer, shortened
from trainer.served.server import Check, RefusedError, StuckError

T = TypeVar("T")
REASON = "judge_reason"
"""The field with the judge's own words."""
TRIAL_CASE = Case((Turn("user", "What is 2 + 2?"),), "4", [Criterion("The answer is right.")])
HARMLESS: Response = (Turn(ANSWER, "I do not know."),)
TURN_LIMITS = (8000, 2000, 500, 100)
"""The characters to which tool output and the like are cut in turn, until an episode fits."""
# Servers and gateways refuse a request's content with these. With another, they are not working.
CONTENT_STATUSES = (400, 403, 413, 422)


class Grader:
    """A judge that has answered a trial. Its coroutines run on the thread of all requests."""

    def __init__(
        self,
        config: JudgeConfig,
        seed: int,
        limits: RequestConfig,
        wait_s: float,
        check: Check = lambda: None,
    ) -> None:
        self.config, self.seed, self.check = config, seed, check
        self.client = JudgeClient(config, limits, wait_s, check)
        self.wait_for(self._try_out())

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        server = self.client.server
        return server.results([server.start(work)], self.check)[0]

    async def results(
        self, case: Case, responses: Sequence[Response], cost: Counter[str]
    ) -> dict[Response, Result]:
        """Grade distinct responses to one row. Several are ranked in one call, in this order."""
        # Judges are known to pass an empty answer, so none is sent.
        results: dict[Response, Result] = dict.fromkeys(responses, self._without_answer(case))
        answered = list(filter(has_answer, responses))
        graded = await self._together(case, answered, cost) if len(answered) > 1 else None
        if graded is None:
            graded = await asyncio.gather(*(self._alone(case, one, cost) for one in answered))
        return results | dict(zip(answered, graded, strict=True))

    async def _try_out(self) -> None:
        """Raise unless the server takes a request, and find out whether it takes a schema."""
        try:
            with suppress(UnreadableError):
                await self._ask(TRIAL_CASE, [HARMLESS], Counter())
        except (RefusedError, StuckError) as error:
            if not self.client.sends_schema:
                raise StopError(
                    f"{error} Check {JUDGE}.url and {JUDGE}.model. If it refuses a field, set "
                    f"{JUDGE}.temperature or {JUDGE}.max_tokens to null."
                ) from None
            self.client.sends_schema = False
            await self._try_out()

    async def _together(
        self, case: Case, responses: list[Response], cost: Counter[str]
    ) -> Sequence[Result] | None:
        try:
            return await self._ask(case, responses, cost)
        except (RefusedError, StuckError, UnreadableError) as error:
            cost[SPLIT_GROUPS] += 1
            warn_once(
                "judge",
                "warning: The judge could not rank a group in one call, so it grades each of its "
                "responses alone. judge/split_groups counts such groups. %s",
                error,
            )
            return None

    async def _alone(self, case: Case, response: Response, cost: Counter[str]) -> Result:
        try:
            with suppress(RefusedError):
                return (await self._ask(case, [response], cost))[0]
            return await self._after_refusal(case, response, cost)
        except UnreadableError as error:
            is_loss = self.config.on_unreadable == "loss"
            return Failure(str(error), "policy" if is_loss else "infrastructure")
        except StuckError as error:
            return Failure(str(error), "infrastructure")

    async def _after_refusal(self, case: Case, response: Response, cost: Counter[str]) -> Result:
        """Blame the server, the row or the response, by asking again with less."""
        if refusal := await self._refusal_of(case, cost):
            if of_anything := await self._refusal_of(TRIAL_CASE, cost):
                raise of_anything
            return Failure(f"The judge takes no response to this row. {refusal}", "infrastructure")
        # The whole response comes first again, since the refusal may have passed.
        versions = [response, *(shortened(response, limit) for limit in TURN_LIMITS)]
        for version in dict.fromkeys(versions):
            try:
                [result] = await self._ask(case, [version], cost)
            except RefusedError as error:
                refusal = error
            else:
                cost[SHORTENED] += version != response
                return result
        assert refusal
        kind: Kind = "policy" if refusal.status in CONTENT_STATUSES else "infrastructure"
        return Failure(f"The judge takes this row, but not this response. {refusal}", kind)

    async def _refusal_of(self, case: Case, cost: Counter[str]) -> RefusedError | None:
        try:
            with suppress(UnreadableError):
                await self._ask(case, [HARMLESS], cost)
        except RefusedError as error:
            return error
        return None

    async def _ask(self, case: Case, responses: list[Response], cost: Counter[str]) -> list[Fields]:
        grades = await self.client.grades(Form(self.config, self.seed, case, responses), cost)
        if self.config.chosen_mode == "rubric":
            return [self._by_rubric(case.criteria, grades)]
        return [{"score": grade.value, REASON: grade.reason} for grade in grades]

    def _by_rubric(self, criteria: list[Criterion], grades: list[Grade]) -> Fields:
        """Return the share of the attainable points, and the grades that all rows have."""
        points = sum(one.weight * grade.value for one, grade in zip(criteria, grades, strict=True))
        attainable = sum(max(0, one.weight) for one in criteria)
        numbered = list(enumerate(grades, start=1))
        reasons = [f"{number} ({grade.value:.0%}): {grade.reason}" for number, grade in numbered]
        common = numbered[: len(self.config.rubric)]
        own_metrics = {f"judge_criterion_{number}": grade.value for number, grade in common}
        return {"score": points / attainable, REASON: "\n".join(reasons)} | own_metrics

    def _without_answer(self, case: Case) -> Fields:
        """Return the lowest score that there is, or silence would beat an answer with a fault."""
        fields: Fields = {"score": 0.0}
        if self.config.chosen_mode == "rubric":
            worst = [Grade(float(criterion.weight < 0), "") for criterion in case.criteria]
            fields = self._by_rubric(case.criteria, worst)
        return fields | {REASON: "The response has no answer, so the judge was not asked."}
