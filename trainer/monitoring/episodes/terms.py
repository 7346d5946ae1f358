"""Split an episode's reward into the terms that were added up, each with its weight."""

import math
from typing import Any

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
    terms += _agent_and_rule(fields, trace, config, _sum(terms))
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
    named = {name: weight * _rule_weight(config) for name, weight in config.named_weights.items()}
    if config.reward_model.enable:
        named["reward_model"] = config.reward_model.weight
    if config.judge.is_on:
        named["judge"] = config.judge.weight
    return named


def _agent_and_rule(
    fields: dict[str, Any], trace: Trace | None, config: RewardConfig, named_sum: float
) -> list[Term]:
    """Return the two terms that have a field only where the score would hide them."""
    terms = []
    has_result = trace is not None and trace.reward is not None
    is_shared = config.judge.is_on or config.always_uses_rule or "reward_model" in fields
    if trace and has_result:
        has_field = (is_shared or config.agent_weight != 1) and _is_number(fields.get("agent"))
        score = fields["agent"] if has_field else fields["score"] - named_sum
        terms.append(_term("agent", score, config.agent_weight))
    elif trace and (trace.rewards_turns or trace.turn_rewards):
        terms.append(_term("agent", sum(trace.turn_rewards), config.agent_weight))
    if config.functions or not (config.always_uses_rule or not (has_result or config.judge.is_on)):
        return terms
    weight = _rule_weight(config)
    rest = fields["score"] - named_sum - _sum(terms)
    if weight and (rest or config.always_uses_rule or not (terms or "reward_model" in fields)):
        terms.append(_term("rule", rest / weight, weight))
    elif _is_number(fields.get("rule")):
        terms.append(_term("rule", fields["rule"], weight))
    return terms


def _rule_weight(config: RewardConfig) -> float:
    return 1 if config.rule_weight is None else config.rule_weight


def _term(name: str, score: float, weight: float) -> Term:
    # Rounding removes what a subtraction of floats leaves.
    return {"name": name, "score": round(float(score), 12), "weight": float(weight)}


def _sum(terms: list[Term]) -> float:
    return sum(term["score"] * term["weight"] for term in terms)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
