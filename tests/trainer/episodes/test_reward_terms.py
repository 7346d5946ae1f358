"""The weights in the sum of rewards, against sums worked out by hand."""

from unittest import mock

import numpy as np
import pytest

from config.failures import Failure
from config.schema import JudgeConfig, RewardConfig, RewardFunctionConfig, RewardModelConfig
from reward.function import IS_BARE, NOT_APPLICABLE, TOKEN_REWARDS
from rollout.batch import Batch, objects
from rollout.chat.trace import Trace
from trainer.data.examples import Example
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.reward_terms import Terms, judge_term, model_term, total
from trainer.episodes.scoring import Rewards

MODEL = RewardModelConfig(weight=0.5, shift=-1, scale=0.25, clip=[-1, 2])
VERDICT = judge_term({"score": 1, "judge_reason": "Right."})


def test_each_term_has_its_weight_and_a_field_without_it():
    config = RewardConfig(
        custom_reward_function=RewardFunctionConfig("own.py"),
        agent_weight=2,
        rule_weight=10,
        reward_model=MODEL,
        judge=JudgeConfig(weight=100),
    )
    function = {"score": 3, "feedback": "Own.", TOKEN_REWARDS: [1, 2]}
    terms = Terms({"score": 1}, function, model_term(5, MODEL), VERDICT)
    assert total(terms, Trace(turn_rewards=[0.25]), config) == {
        "score": 2.5 + 30 + 0.5 + 100,
        "agent": 1.25,
        "rule": 3,
        "reward_model": 1,
        "reward_model_raw": 5,
        "judge": 1,
        "acc": 1,
        "judge_reason": "Right.",
        "feedback": "Own.",
        TOKEN_REWARDS: [10, 20],
    }


def test_a_built_in_scorer_beside_a_judge_stays_the_accuracy():
    wrong = {"score": 0, "acc": 0, IS_BARE: True}
    config = RewardConfig(rule_weight=1)
    assert total(Terms(function=wrong, judge=VERDICT), None, config)["acc"] == 0
    assert total(Terms(function=NOT_APPLICABLE, judge=VERDICT), None, config)["score"] == 1
    down = Failure("Down.", "infrastructure")
    assert total(Terms(function=wrong, judge=down), None, config) is down


def rewards_with(model=None, **settings):
    no_function = mock.MagicMock(splits=0)
    return Rewards(RewardConfig(**settings), no_function, None, model)


def test_a_length_penalty_is_added_to_a_clipped_reward_model():
    batch = Batch.of_rows([([1], [2] * length) for length in (1, 2, 3, 4)])
    examples = dict.fromkeys(batch.prompts, Example("", [], "chat", None, {}, "model"))
    outputs = np.array([-100, 5, 100, np.nan])
    rewards = rewards_with(lambda *_: outputs, reward_model=MODEL, length_penalty=0.1)
    batch = batch.with_columns(texts=objects("abcd"))
    batch = rewards.add_scores(batch, examples, FailedEpisodes())
    assert batch.scores.tolist() == pytest.approx([-0.6, 0.3, 0.7, -0.6])
    assert batch.extras["length_penalty"].tolist() == pytest.approx([-0.1, -0.2, -0.3, -0.4])


def test_an_agents_weight_covers_its_turns_and_what_stalling_is_charged():
    traces = [
        Trace(replies=1, reward=-1, turn_rewards=[0.5]),
        Trace(replies=1, turn_rewards=[0.5], rewards_turns=True),
    ]
    batch = Batch.of_rows([([1], [2])] * 2)
    batch = batch.with_columns(traces=objects(traces), turn_rewards=np.float32([0.5, 0.5]))
    examples = dict.fromkeys(batch.prompts, Example("", [], "game", None, {}, "none"))
    batch = rewards_with(agent_weight=4).add_scores(batch, examples, FailedEpisodes())
    assert batch.scores.tolist() == [-2, -2] and batch.turn_rewards.tolist() == [2, 2]
    assert batch.extras["agent"].tolist() == [-0.5, 0.5]
