"""Start the judge on episodes as they end, in as few calls as give each its verdict.

Equal responses of a group share a call. A ranking judge has one call for the whole group, which
starts with its last episode.
"""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from reward.function import Result
from reward.pending import Verdict
from rollout.batch import Batch
from rollout.replies import PROMPT_END_TOKENS, opened_tags
from rollout.tokenizer import Messages, Tokenizer
from trainer.data.examples import Example
from trainer.judge.cases import Case, case_of
from trainer.judge.grading import Grader
from trainer.judge.responses import Response, agents_response, plain_response


class Call:
    """The grading of one or more episodes of a group."""

    def __init__(self, grader: Grader, case: Case, group_id: int) -> None:
        self._grader, self._case, self._group_id = grader, case, group_id
        self.responses: dict[int, Response] = {}
        """The response of each episode that it serves, by the episode's id."""
        self._future: Future[dict[Response, Result]] | None = None
        self._cost: Counter[str] = Counter()
        self._first_episode: int | None = None
        """The id of the one episode whose verdict holds the call's cost."""

    def start(self) -> Future[dict[Response, Result]]:
        """Send the responses, unless that has been done."""
        if not self._future:
            self._first_episode = min(self.responses)
            # Judges favour some places, so the order must say nothing, not even which ended first.
            distinct = sorted(set(self.responses.values()))
            random.Random(f"{self._grader.seed}/{self._group_id}").shuffle(distinct)
            work = self._grader.results(self._case, distinct, self._cost)
            self._future = self._grader.client.server.start(work)
        return self._future

    def cancel(self) -> None:
        if self._future:
            self._future.cancel()

    def done(self) -> bool:
        return bool(self._future and self._future.done())

    def verdict(self, episode_id: int) -> Verdict:
        """Wait for an episode's verdict. A group that is scored in part is ranked as it is."""
        [results] = self._grader.client.server.results([self.start()], self._grader.check)
        cost = dict(self._cost) if episode_id == self._first_episode else {}
        return Verdict(results[self.responses[episode_id]], cost)


@dataclass
class _Group:
    ended: set[int] = field(default_factory=set)
    calls: dict[Response | None, Call] = field(default_factory=dict)
    """Each call by its response, or under None if it ranks them all."""


class OpenGroups:
    """The calls of the groups that one caller has in flight.

    A ranking judge compares `size` episodes. With a size of 1, it grades each alone.
    """

    def __init__(self, size: int = 1) -> None:
        self.size = size
        self.groups: dict[int, _Group] = defaultdict(_Group)

    def forget(self, group_id: int) -> None:
        """Free a group, and cancel the calls that nothing will read."""
        for call in self.groups.pop(group_id, _Group()).calls.values():
            call.cancel()


@dataclass(frozen=True)
class Judge:
    """The judge as the rewards use it."""

    grader: Grader
    tokenizer: Tokenizer
    with_system_prompt: Callable[[Messages], Messages]

    def begin(
        self, ended: Batch, examples: Sequence[Example], rows: Collection[int], held: OpenGroups
    ) -> dict[int, Call]:
        """Return the call of each of these `rows`. The others have ended with nothing to grade."""
        config, calls = self.grader.config, {}
        ranks = config.mode == "rank" and held.size > 1
        keys = zip(ended.groups.tolist(), ended.ids.tolist(), strict=True)
        for row, (group_id, episode_id) in enumerate(keys):
            group = held.groups[group_id]
            group.ended.add(episode_id)
            if row in rows:
                example = examples[row]
                case = case_of(config, example, self.with_system_prompt(example.messages))
                response = self._response(ended, row, group_id, case)
                new = Call(self.grader, case, group_id)
                calls[row] = group.calls.setdefault(None if ranks else response, new)
                calls[row].responses[episode_id] = response
            if not ranks or len(group.ended) == held.size:
                for call in group.calls.values():
                    call.start()
        return calls

    def _response(self, batch: Batch, row: int, group_id: int, case: Case) -> Response:
        shows_thinking = self.grader.config.show_thinking
        if batch.traces is not None:
            return agents_response(batch.traces[row].exchanges, case.task, shows_thinking)
        prompt_end = batch.prompts[group_id].token_ids[-PROMPT_END_TOKENS:]
        opening = opened_tags(self.tokenizer.backend.decode(prompt_end))
        return plain_response(batch.texts[row], opening, shows_thinking)
