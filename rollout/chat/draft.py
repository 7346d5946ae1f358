"""A reply that is being sampled, and the episode's budget of tokens, from which it is paid."""

from dataclasses import dataclass, replace

from rollout.batch import Finish
from rollout.chat.reading import Reading, ReplyReader
from rollout.engines.base import PER_TOKEN, Completion


@dataclass
class ResponseBudget:
    """The tokens that an episode has left."""

    left: int

    def take(self, wanted: int) -> int:
        taken = max(0, min(wanted, self.left))
        self.left -= taken
        return taken


class Draft:
    """One choice of a request.

    Replies that are sampled at the same time draw on one budget as their tokens arrive. What the
    budget cannot pay for is cut off, just as if the request had had a lower limit.
    """

    def __init__(self, index: int, reader: ReplyReader, budget: ResponseBudget) -> None:
        self.index, self.reader, self._budget = index, reader, budget
        self.paid = budget.take(1)  # No request that was admitted is left without a reply.
        self.shown = 0
        """How many tokens a stream has passed on to its client."""
        self._received = Completion(0, [], [], Finish.PAUSED)

    def add(self, part: Completion) -> None:
        for name in PER_TOKEN:
            getattr(self._received, name).extend(getattr(part, name))
        self.paid += self._budget.take(len(self._received.token_ids) - self.paid)

    def part(self, start: int, end: int | None = None) -> Completion:
        """Return tokens that have arrived and are paid for."""
        return self._received.part(start, self.paid if end is None else end)

    def read(self, completion: Completion) -> Reading:
        """Pay for the finished completion, and read it up to where the budget ends."""
        self.paid += self._budget.take(len(completion.token_ids) - self.paid)
        if len(completion.token_ids) > self.paid:
            cut = completion.first(self.paid, len(self.reader.request.prompt_ids))
            completion = replace(cut, finish=Finish.LENGTH)
        reading = self.reader.read(completion)
        self.settle(reading.reply.completion_tokens)
        return reading

    def settle(self, count: int) -> None:
        """Give back what was paid beyond this many tokens, as for those after a stop sequence."""
        self._budget.left += self.paid - count
        self.paid = count
