"""Split an episode's reward into the terms that were added up, each with its weight."""

import math
from typing import Any, TypeGuard

from config.schema import RewardConfig
from rollout.chat.trace import Trace

Term = dict[str, Any]


def terms_of(
    reward: float, fields: dict[str, Any], trace: Trace | None, config: RewardConfig
) -> list[Term]:
    """Return terms whose weighted sum is `reward`. `fields` are what scoring gave the episode."""
    if math.isnan(reward):
        return []
    # A failed episode's fields are only filled in, and its score comes from other episodes.
    if fields.get("failure_kind"):
        return [_term("failure", reward, 1)]
    terms = [
        _term(name, fields[name], weight)
        for name, weight in _named_weights(config).items()
        if _is_number(fields.get(name))
    ]
    terms += _agent_and_rule(fields, trace, config, terms)
    if config.length_penalty and _is_number(fields.get("length_penalty")):
        tokens = round(-fields["length_penalty"] / config.length_penalty)
        terms.append(_term("length_penalty", tokens, -config.length_penalty))
    rest = reward - _sum(terms)
    if abs(rest) > 1e-9 * max(1, abs(reward)):
        is_overlong = config.reward_kwargs.overlong_buffer_cfg.enable and rest < 0
        terms.append(_term("overlong_penalty" if is_overlong else "other", rest, 1))
    return terms


def _named_weights(config: RewardConfig) -> dict[str, float]:
    """Return the weights of the terms that always have a field of their own."""
    named = config.named_weights
    if config.reward_model.enable:
        named["reward_model"] = config.reward_model.weight
    if config.judge.is_on:
        named["judge"] = config.judge.weight
    return named


def _agent_and_rule(
    fields: dict[str, Any], trace: Trace | None, config: RewardConfig, others: list[Term]
) -> list[Term]:
    """Return the two terms that have a field only where the score would hide them."""
    has_agent = trace is not None and trace.reward is not None
    # The rule stands in where nothing else gives a score.
    is_rule_needed = config.always_uses_rule or not (has_agent or others)
    terms = []
    if has_agent:
        is_whole_score = not (others or is_rule_needed) and config.agent_weight == 1
        own = None if is_whole_score else fields.get("agent")
        terms.append(
            _term("agent", own if _is_number(own) else fields["score"], config.agent_weight)
        )
    elif trace and (trace.rewards_turns or trace.turn_rewards):
        terms.append(_term("agent", sum(trace.turn_rewards), config.agent_weight))
    if is_rule_needed and not config.functions:
        if has_agent or others or config.rule_weight is not None:
            own = fields.get("rule")
        else:
            own = fields["score"] - _sum(terms)
        weight = 1 if config.rule_weight is None else config.rule_weight
        terms += [_term("rule", own, weight)] if _is_number(own) else []
    return terms


def _term(name: str, score: float, weight: float) -> Term:
    # Rounding removes what a subtraction of floats leaves.
    return {"name": name, "score": round(float(score), 12), "weight": float(weight)}


def _sum(terms: list[Term]) -> float:
    return sum(term["score"] * term["weight"] for term in terms)


def _is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)
