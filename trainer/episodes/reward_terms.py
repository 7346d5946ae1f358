"""Add up an episode's rewards, each with its weight and with a field for its own score."""

import math
from typing import NamedTuple

from config.failures import Failure
from config.schema import RewardConfig, RewardModelConfig
from reward.function import IS_BARE, NOT_APPLICABLE, TOKEN_REWARDS, Fields, Result
from rollout.chat.trace import Trace
from trainer.judge.grading import REASON

AGENT, RULE, REWARD_MODEL, JUDGE = "agent", "rule", "reward_model", "judge"
"""The fields that hold these terms' own scores, before their weights."""
NOT_FINITE = Failure("The reward model's score is not finite.", "policy")


class Terms(NamedTuple):
    """What each reward has made of an episode. One that does not apply to it is None."""

    agent: Result | None = None
    function: Result | None = None
    model: Result | None = None
    judge: Result | None = None


def model_term(raw: float, config: RewardModelConfig) -> Result:
    """Return the fields of a reward model's output, which is shifted, scaled and then clipped."""
    if not math.isfinite(raw):
        return NOT_FINITE
    if not config.changes_scores:
        return {"score": raw, REWARD_MODEL: raw}
    low, high = config.clip or (-math.inf, math.inf)
    score = min(max((raw + config.shift) * config.scale, low), high)
    return {"score": score, REWARD_MODEL: score, f"{REWARD_MODEL}_raw": raw}


def judge_term(verdict: Result) -> Result:
    """Return the fields of a verdict.

    Its reason is SDPO's feedback, unless another term has one.
    """
    if isinstance(verdict, Failure):
        return verdict
    return verdict | {JUDGE: verdict["score"], "feedback": verdict[REASON]}


def turn_sum(trace: Trace | None) -> float:
    """Return the sum of the rewards that an agent has given to single turns."""
    return sum(trace.turn_rewards) if trace else 0


def total(terms: Terms, trace: Trace | None, config: RewardConfig) -> Result:
    """Return the fields of the weighted sum, or the failure that decides."""
    given = [term for term in terms if term is not None]
    applying = [term for term in given if term != NOT_APPLICABLE] or given
    if failures := [term for term in applying if isinstance(term, Failure)]:
        return min(failures, key=lambda failure: failure.kind != "policy")
    rule_weight = 1 if config.rule_weight is None else config.rule_weight
    weights = config.agent_weight, rule_weight, config.reward_model.weight, config.judge.weight
    pairs = zip(terms, weights, strict=True)
    scored = [(term, weight) for term, weight in pairs if isinstance(term, dict)]
    fields: Fields = {"score": 0.0}
    for term, weight in reversed(scored):
        fields |= _passed_on(term, weight)
    weighted = sum(_times(term["score"], weight) for term, weight in scored)
    turns = turn_sum(trace)
    fields["score"] = weighted + _times(turns, config.agent_weight)
    own_scores = _own_scores(terms, trace, len(scored), config)
    return fields | own_scores | _accuracy(terms, turns, config)


def _times(value: float, weight: float) -> float:
    """Multiply, but leave a whole number whole under the default weight, as dumps have it."""
    return value if weight == 1 else value * weight


def _passed_on(term: Fields, weight: float) -> Fields:
    fields = {name: value for name, value in term.items() if name not in ("acc", IS_BARE)}
    if TOKEN_REWARDS in fields:
        fields[TOKEN_REWARDS] = [weight * reward for reward in fields[TOKEN_REWARDS]]
    return fields


def _own_scores(terms: Terms, trace: Trace | None, count: int, config: RewardConfig) -> Fields:
    """Return the agent's and the rule's scores, where the sum of `count` terms would hide them."""
    fields = {}
    is_weighted = config.agent_weight != 1
    if isinstance(terms.agent, dict):
        if count > 1 or is_weighted:
            fields[AGENT] = terms.agent["score"] + turn_sum(trace)
    elif trace and (trace.rewards_turns or trace.turn_rewards) and (terms.judge or is_weighted):
        fields[AGENT] = turn_sum(trace)
    # Each of `reward.functions` has its field already.
    rule = None if config.functions else terms.function
    if isinstance(rule, dict) and (count > 1 or config.rule_weight is not None):
        fields[RULE] = rule.get(RULE, rule["score"])
    return fields


def _accuracy(terms: Terms, turns: float, config: RewardConfig) -> Fields:
    """Return `acc` as a term states it, or else from a bare number or a reference judge."""
    scored = [term for term in terms if isinstance(term, dict)]
    if stated := [term["acc"] for term in scored if "acc" in term and IS_BARE not in term]:
        return {"acc": stated[0]}
    if isinstance(agent := terms.agent, dict) and IS_BARE in agent:
        return {"acc": agent["acc"] + turns if turns else agent["acc"]}
    if isinstance(function := terms.function, dict) and IS_BARE in function:
        number = function["acc"]
        if not config.is_custom:
            return {"acc": number}
        # Beside another reward, a function's bare number may well be a length penalty.
        if len(scored) == 1:
            return {"acc": turns + max(0, number) if turns else number}
    if isinstance(terms.judge, dict) and config.judge.chosen_mode == "reference":
        return {"acc": terms.judge["score"]}
    return {}
