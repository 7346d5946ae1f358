"""The rules for a judge's settings, and for the other terms of the sum of rewards."""

import math
from collections.abc import Iterator

from config.checks.servers import server_problems
from config.schema import JUDGE, REWARD_MODEL, ROLLOUT, Config, JudgeConfig

NUMBERS = (
    "reward.rule_weight",
    "reward.agent_weight",
    "reward.length_penalty",
    f"{REWARD_MODEL}.weight",
    f"{REWARD_MODEL}.shift",
    f"{REWARD_MODEL}.scale",
    f"{JUDGE}.weight",
)
OWN_FIELDS = frozenset({"model", "messages", "response_format", "stream", "n"})
"""The fields of a request on which reading a verdict depends."""


def conflicts(config: Config) -> Iterator[str]:
    reward = config.reward
    yield from (f"{key} must be finite." for key in NUMBERS if math.isinf(config.value(key) or 0))
    clip = reward.reward_model.clip
    if clip and not (len(clip) == 2 and clip[0] < clip[1]):
        yield f"{REWARD_MODEL}.clip must be a lowest and a highest score, such as [-5,5]."
    if reward.rule_weight is not None and reward.functions:
        yield (
            "reward.rule_weight is for a built-in scorer or custom_reward_function, and "
            "reward.functions replaces those. Remove it, and use reward.weights."
        )
    if reward.judge.url is None:
        return
    yield from server_problems(JUDGE, reward.judge.served)
    yield from _rubric_conflicts(reward.judge)
    if taken := sorted(OWN_FIELDS & reward.judge.extra_body.keys()):
        yield f"{JUDGE}.extra_body: Tandem decides {', '.join(taken)} itself. Remove that."
    if reward.judge.mode == "rank" and config.needs_engine and config.trains:
        yield from _ranking_conflicts(config)


def _rubric_conflicts(judge: JudgeConfig) -> Iterator[str]:
    if judge.mode == "rubric" and not judge.has_rubric:
        yield (
            f"{JUDGE}.mode=rubric has no criteria. List them in {JUDGE}.rubric, or name their "
            f"column in {JUDGE}.rubric_key."
        )
    if judge.mode == "reference" and judge.has_rubric:
        yield f"{JUDGE}.mode=reference reads no rubric. Remove the rubric, or the mode."
    if not all(map(str.strip, judge.rubric)):
        yield f"{JUDGE}.rubric has an empty criterion. Remove it."


def _ranking_conflicts(config: Config) -> Iterator[str]:
    ranks = f"{JUDGE}.mode=rank compares the responses of a group in one call"
    if config.rollout.n < 2:
        yield f"{ranks}. Set {ROLLOUT}.n to 2 or more, or grade by a rubric."
    if config.algorithm.rollout_budget.enable:
        yield (
            f"{ranks}, and the rollout budget scores a group in parts. Use "
            "algorithm.filter_groups.enable=true in its place, or grade by a rubric."
        )
    if config.algorithm.adv_estimator == "remax":
        yield f"{ranks}, and remax's baseline is not among them. Use grpo, or grade by a rubric."
