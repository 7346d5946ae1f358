import textwrap

import pytest

from config.errors import UserError
from reward.client import RewardClient
from tests.support.launches import config_with


@pytest.fixture
def score(tmp_path):
    def score(source, responses=("a",), *overrides):
        (tmp_path / "reward.py").write_text(textwrap.dedent(source))
        config = config_with(
            f"custom_reward_function.path={tmp_path}/reward.py", "reward.num_workers=2", *overrides
        )
        samples = [
            {"data_source": "s", "solution_str": text, "ground_truth": [1], "extra_info": {"k": 2}}
            for text in responses
        ]
        with RewardClient(config.reward) as pool:
            return [
                result if isinstance(result, str) else result["score"]
                for result in pool.score(samples)
            ]

    return score


@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None): return "
        "extra_info['k'] + 1",
        "def compute_score(data_source, solution_str, ground_truth): return ground_truth[0] + 2",
        "def compute_score(**given): return {'score': len(given) - 1}",
        "async def compute_score(solution_str): return 3.0",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos): return [3] * "
        "len(solution_strs)",
        "import torch\ndef compute_score(solution_str): return {'score': torch.tensor([3.0])}",
        "from verl.utils.reward_score import gsm8k\n"
        "def compute_score(): return 3 * gsm8k.compute_score('#### 1', '1')",
        "from verl.tools.base_tool import BaseTool\n"
        "class T(BaseTool): pass\n"
        "def compute_score(): return 3",
        "import numpy\ndef compute_score(solution_str): return numpy.float32(3)",
        "from signal import *\n"
        "def compute_score(solution_str): signal(SIGALRM, print); alarm(0); return 3",
        "from dataclasses import *\n"
        "@dataclass\n"
        "class A: x: 'int' = 3\n"
        "def compute_score(solution_str): return A().x",
    ],
)
def test_forms_of_function(score, source):
    assert score(source, "abc", "reward.num_workers=1") == [3, 3, 3]


def test_modules_beside_the_users_file_win_over_tandems_packages_also_in_late_imports(
    score, tmp_path
):
    (tmp_path / "config.py").write_text("WEIGHT = 4")
    (tmp_path / "helper.py").write_text("from config import WEIGHT")
    source = "def compute_score(solution_str, bonus): import helper; return helper.WEIGHT + bonus"
    assert score(source, "a", "+custom_reward_function.reward_kwargs.bonus=0.5") == [4.5]


@pytest.mark.parametrize("prefix", ["", "async "])
def test_each_kind_of_failure_costs_one_sample(score, prefix):
    source = f"""
        import os, signal, sys
        {prefix}def compute_score(solution_str):
            while solution_str == "hang": pass
            if solution_str == "crash": os.kill(os.getpid(), signal.SIGSEGV)
            if solution_str == "exit": sys.exit(0)
            results = {{"none": None, "nan": float("nan"), "dict": {{"acc": 1}}, "ok": 1}}
            return results[solution_str]
    """
    causes = {
        "hang": "more than 1 s",
        "crash": "SIGSEGV",
        "exit": "SystemExit",
        "raise": "KeyError: 'raise'",
        "none": "score None",
        "nan": "score nan",
        "dict": "without 'score'",
    }
    results = score(
        source, [text for fault in causes for text in (fault, "ok")], "reward.timeout_s=1"
    )
    assert results[1::2] == [1] * len(causes)
    assert all(
        cause in result for cause, result in zip(causes.values(), results[::2], strict=True)
    ), results


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("\nimport absent_module", "line 2 fails on import: ModuleNotFoundError"),
        ("from verl import register", "register belongs to verl.*Copy what you need"),
        ("import verl.workers.reward_manager", "verl.workers belongs to verl"),
        ("def compute_score(:", "SyntaxError"),
        ("def compute_scores(): pass", "Did you mean compute_scores?"),
        ("def compute_score(response, answer): pass", "missing a required argument: 'response'"),
        ("import os; os.abort()", "ended its process with signal SIGABRT"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_at_the_start(score, source, cause):
    with pytest.raises(UserError, match=cause):
        score(source, "a", "reward.num_workers=1")


def test_async_calls_overlap_up_to_the_limit(score):
    source = """
        import asyncio
        running = set()
        async def compute_score(solution_str):
            running.add(solution_str)
            await asyncio.sleep(0.3)
            count = len(running)
            running.remove(solution_str)
            return count
    """
    assert (
        max(score(source, "abcdefghijkl", "reward.num_workers=1", "reward.max_concurrent=5")) == 5
    )


def test_a_call_that_hangs_does_not_hold_up_those_that_arrive_after_it(tmp_path):
    (tmp_path / "reward.py").write_text(
        "import time\ndef compute_score(solution_str):\n    return time.sleep(solution_str) or 1"
    )
    config = config_with(
        f"custom_reward_function.path={tmp_path}/reward.py", "reward.num_workers=2"
    ).reward
    with RewardClient(config) as pool:
        [slow] = pool.submit([{"solution_str": 99}])
        for _ in range(3):
            found = [
                future.result(30)["score"] for future in pool.submit([{"solution_str": 0}] * 2)
            ]
            assert found == [1, 1]
        assert not slow.done()
