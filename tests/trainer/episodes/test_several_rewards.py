"""Reward functions in TRL's form, several of them with weights, and rewards for single tokens."""

import numpy as np
import pytest

from config.schema import AlgorithmConfig
from reward.client import RewardClient
from rollout.batch import Batch, objects
from rollout.tokenizer import Tokenizer
from tests.support.launches import config_with
from tests.support.peers import PEERS, needs_peers
from trainer.algorithms.kl_penalty import TokenRewards
from trainer.data.examples import read_example
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.scoring import Rewards
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import episode_metrics

FUNCTIONS = """
import numpy

def exact(completions, solution, **kwargs):
    return [float(text == truth) for text, truth in zip(completions, solution)]

def seen(prompts, completions, completion_ids, topic, trainer_state, log_extra, log_metric):
    log_extra("seen", [list(row) for row in zip(prompts, completions, completion_ids)])
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    return numpy.ones(len(topic))

async def only_maths(completions, topic, **kwargs):
    return [2 if name == "maths" else None for name in topic]

def verls(solution_str, ground_truth):
    assert solution_str != "!"
    return {"score": len(solution_str), "acc": solution_str == ground_truth}

def by_token(response_ids):
    return [0.5 * place for place in range(len(response_ids))]

def by_token_in_trls_form(completion_ids):
    return [[1] * len(ids) for ids in completion_ids]

def too_few(response_ids):
    return [1, 2]

def by_name(completions, ground_truth):
    return [float(text == truth) for text, truth in zip(completions, ground_truth)]

def one_number(completions):
    return 1
"""
ROWS = [
    {"prompt": "Q", "solution": "ab", "topic": "maths"},
    {"prompt": "R", "solution": "c", "topic": "art"},
]


@pytest.fixture
def score(tmp_path, tiny_model):
    (tmp_path / "own.py").write_text(FUNCTIONS)

    def score(names, texts=("ab", "xyz"), *options, rows=ROWS):
        entries = ",".join(name if ":" in name else f"{tmp_path}/own.py:{name}" for name in names)
        basics = ["reward={num_workers:1,max_failure_ratio:1}", "data.answer_key=solution"]
        config = config_with(f"reward.functions=[{entries}]", *basics, *options)
        tokenizer = Tokenizer(tiny_model(), config.model)
        batch = Batch.of_rows(
            [([n + 5], ids) for n, ids in enumerate(tokenizer.encode_rendered(list(texts)))]
        )
        examples = {n: read_example("row", row, config, False) for n, row in enumerate(rows)}
        with RewardClient(config.reward) as pool:
            scorer = Rewards(config.reward, pool, tokenizer, steps=(1, 4))
            return scorer.add_scores(
                batch.with_columns(texts=objects(texts)), examples, FailedEpisodes()
            )

    return score


def test_functions_of_every_form_add_up_and_each_has_a_metric(score):
    batch = score(
        ["exact", "only_maths", "verls", "exact"], ("ab", "xyz"), "reward.weights=[1,0.5,-0.25,10]"
    )
    assert batch.scores.tolist() == [1 + 0.5 * 2 - 0.25 * 2 + 10, -0.25 * 3]
    metrics = {
        name: value
        for name, value in episode_metrics(batch, 9).items()
        if name.startswith("reward/")
    }
    expected = {
        "score": 5.375,
        "exact": 0.5,
        "only_maths": 2,
        "verls": 2.5,
        "exact_4": 0.5,
        "acc": 0.5,
    }
    assert metrics == {f"reward/{name}/mean": value for name, value in expected.items()}


def test_what_trls_form_is_given(score):
    chat = [{"role": "user", "content": "R"}]
    batch = score(["seen"], rows=[ROWS[0], ROWS[1] | {"prompt": chat}])
    first, second = (ids.tolist() for ids in batch.split(batch.token_ids))
    assert batch.extras["seen/seen"].tolist() == [
        ["Q", "ab", first],
        [chat, [{"role": "assistant", "content": "xyz"}], second],
    ]
    assert (batch.extras["progress"].tolist(), batch.extras["acc"].tolist()) == ([0.25] * 2, [1, 1])


@needs_peers
def test_a_function_of_trl_itself(score):
    rows = [row | {"prompt": [{"role": "user", "content": "Q"}]} for row in ROWS]
    texts = ("<think>a</think>b", "b")
    functions = [f"{PEERS}/trl/rewards/format_rewards.py:think_format_reward"]
    found = score(functions, texts, rows=rows).scores.tolist()
    assert found == [1, 0]


def test_a_failure_or_no_score_at_all_costs_one_response(score, messages):
    np.testing.assert_equal(score(["exact", "verls"], ("ab", "!")).scores, [3, 0])
    np.testing.assert_equal(score(["only_maths"]).scores, [2, 0])
    np.testing.assert_equal(score(["too_few"]).scores, [3, 0])
    np.testing.assert_equal(score(["one_number"]).scores, [np.nan, np.nan])
    for cause in (
        "AssertionError",
        "each returned None",
        "2 rewards for 3 tokens",
        "returned 1, and no list",
    ):
        assert cause in messages.text


def test_rewards_for_tokens_stay_on_their_tokens_and_the_rest_lies_on_the_last(score):
    batch = score(
        ["by_token", "by_token_in_trls_form", "exact"], ("ab", "xyz"), "reward.weights=[2,0.25,10]"
    )
    found = TokenRewards(AlgorithmConfig()).add_to(batch, Meter()).rewards.tolist()
    assert found == [0.25, 11.25, 0.25, 1.25, 2.25]
    assert batch.scores.tolist() == [11.5, 3.75]
    assert list(batch.extras) == ["score", "by_token", "by_token_in_trls_form", "exact"]


def test_a_column_named_ground_truth_is_passed_as_it_is(score):
    rows = [{"prompt": "Q", "ground_truth": truth} for truth in ("ab", "c")]
    found = score(["by_name"], ("ab", "xyz"), "data.answer_key=null", rows=rows).scores.tolist()
    assert found == [1, 0]
