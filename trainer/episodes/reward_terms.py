"""Add up an episode's rewards: its agent's, its turns', the function's and the reward model's."""

from config.failures import Failure
from reward.function import IS_BARE, NOT_APPLICABLE, Fields, Result

AGENT, REWARD_MODEL = "agent", "reward_model"
"""The fields that hold these terms' own scores."""


def total(
    agent: Result | None,
    function: Result | None,
    model: Result | None,
    turns: float,
    function_is_built_in: bool,
) -> Result:
    """Return the fields of the sum of an episode's rewards, or the failure that decides.

    A reward that does not apply to the episode is None.
    """
    given = [term for term in (agent, function, model) if term is not None]
    applying = [term for term in given if term != NOT_APPLICABLE] or given
    if failures := [term for term in applying if isinstance(term, Failure)]:
        return min(failures, key=lambda failure: failure.kind != "policy")
    terms = [term for term in applying if isinstance(term, dict)]
    fields: Fields = {"score": 0.0}
    for term in reversed(terms):
        fields |= {name: value for name, value in term.items() if name not in ("acc", IS_BARE)}
    fields["score"] = sum(term["score"] for term in terms) + turns
    if len(terms) > 1 and isinstance(agent, dict):
        fields[AGENT] = agent["score"] + turns
    return fields | _accuracy(terms, turns, agent, function if function_is_built_in else None)


def _accuracy(
    terms: list[Fields], turns: float, agent: Result | None, built_in: Result | None
) -> Fields:
    """Return `acc` as a term states it, or else from a bare number and the turns' rewards."""
    if stated := [term["acc"] for term in terms if "acc" in term and IS_BARE not in term]:
        return {"acc": stated[0]}
    # Beside another reward, a function's bare number may well be a length penalty.
    if not terms or IS_BARE not in terms[0] or (len(terms) > 1 and terms[0] is not agent):
        return {}
    number = terms[0]["acc"]
    if not turns or terms[0] is built_in:
        return {"acc": number}
    return {"acc": turns + (number if terms[0] is agent else max(0, number))}
