"""Add up an episode's rewards: its agent's, its turns', the function's and the reward model's."""

from typing import NamedTuple

from config.failures import Failure
from config.log import warn_once
from reward.function import IS_BARE, NOT_APPLICABLE, TOKEN_REWARDS, Fields, Result

AGENT, REWARD_MODEL = "agent", "reward_model"
"""The fields that hold these terms' own scores."""
MOST_FIELDS = 256


class Terms(NamedTuple):
    """The rewards of one episode. One that does not apply to it is None."""

    agent: Result | None = None
    function: Result | None = None
    model: Result | None = None
    turns: float = 0.0
    function_is_built_in: bool = False

    def total(self) -> Result:
        """Return the fields of their sum, or the failure that decides."""
        given = [term for term in (self.agent, self.function, self.model) if term is not None]
        applying = [term for term in given if term != NOT_APPLICABLE] or given
        if failures := [term for term in applying if isinstance(term, Failure)]:
            return min(failures, key=lambda failure: failure.kind != "policy")
        terms = [term for term in applying if isinstance(term, dict)]
        fields: Fields = {"score": 0.0}
        for term in reversed(terms):
            fields |= {name: value for name, value in term.items() if name not in ("acc", IS_BARE)}
        fields["score"] = sum(term["score"] for term in terms) + self.turns
        if len(terms) > 1 and isinstance(self.agent, dict):
            fields[AGENT] = self.agent["score"] + self.turns
        return fields | self._accuracy(terms)

    def _accuracy(self, terms: list[Fields]) -> Fields:
        """Return `acc` as a term states it, or else from a bare number and the turns' rewards."""
        if stated := [term["acc"] for term in terms if "acc" in term and IS_BARE not in term]:
            return {"acc": stated[0]}
        # Beside another reward, a function's bare number may well be a length penalty.
        if not terms or IS_BARE not in terms[0] or (len(terms) > 1 and terms[0] is not self.agent):
            return {}
        number = terms[0]["acc"]
        if not self.turns or (terms[0] is self.function and self.function_is_built_in):
            return {"acc": number}
        return {"acc": self.turns + (number if terms[0] is self.agent else max(0, number))}


class FieldNames:
    """The names of a run's reward fields.

    Each becomes a column and metrics, so there is a limit.
    """

    def __init__(self) -> None:
        self._names = {"score", "acc", "pred", "feedback", TOKEN_REWARDS}

    def kept(self, fields: Fields) -> Fields:
        """Return the fields that fit the limit."""
        for name in fields:
            if len(self._names) < MOST_FIELDS:
                self._names.add(name)
            elif name not in self._names:
                warn_once(
                    "reward fields",
                    "warning: The rewards have over %d different fields, so further ones such as "
                    "%.60r are dropped. Give a field the same name in every row.",
                    MOST_FIELDS,
                    name,
                )
        return {name: value for name, value in fields.items() if name in self._names}
