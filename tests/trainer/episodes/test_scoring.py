"""What reaches a scorer, and what happens when it hangs."""

import threading
from dataclasses import replace

import numpy as np
import pytest

from config.errors import StopError
from reward.client import RewardClient
from rollout.batch import Batch, objects
from rollout.chat.trace import Trace
from rollout.tokenizer import Tokenizer
from tests.rollout.chat.test_contexts import with_template
from tests.rollout.environments.test_agents import call, folder, run_agents  # noqa: F401
from tests.support.agents import run_episodes
from tests.support.launches import config_with
from tests.support.models import architecture, byte_tokenizer, write_chat_model
from tests.support.peers import needs_peers
from trainer.data.examples import Example
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.scoring import Rewards

QUESTION = [{"role": "user", "content": "Capital?"}]
SPECIAL = [
    "<think>",
    "</think>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
    "<|start|>",
    "<|im_start|>",
    "[THINK]",
    "[/THINK]",
]
HARMONY = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Paris"
)
ECHO = (
    "def compute_score(solution_str, prompt, messages, extra_info):\n"
    "    return {'score': 0, **locals()}"
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer(special=SPECIAL).save_pretrained(path)
    architecture("llama").save_pretrained(path)
    return Tokenizer(path, config_with().model)


def batch_of(tokenizer, *pairs):
    batch = Batch.of_rows(
        [tokenizer.encode_rendered([prompt, f"{response}</s>"]) for prompt, response in pairs]
    )
    return with_texts(batch, tokenizer)


def with_texts(batch, tokenizer):
    return batch.with_columns(texts=objects(tokenizer.decode(batch.final_responses())))


def scored(batch, tokenizer, *options, function=None, path=None, rows=(("default", "Paris"),)):
    if function:
        (path / "reward.py").write_text(function)
        options = (f"custom_reward_function.path={path}/reward.py", *options)
    config = config_with("reward.num_workers=1", *options).reward
    examples = {
        group: Example("", QUESTION, *rows[group % len(rows)], {}) for group in batch.prompts
    }
    with RewardClient(config) as pool:
        return Rewards(config, pool, tokenizer).add_scores(batch, examples, FailedEpisodes())


def test_structure_reaches_the_built_in_scorers(tokenizer):
    cases = [
        ("1", HARMONY, "default", "Paris", 1),
        ("2", "[THINK]Answer: Rome[/THINK]Paris", "default", "Paris", 1),
        ("3", r"<think>Hm.</think>\boxed{7}", "deepscaler", "7", 1),
        ("4<think>\n", r"Hm.</think>\boxed{7}", "hiyouga/geometry3k", "7", 1),
        ("5", r"Hm.</think>\boxed{7}", "hiyouga/geometry3k", "7", 0.9),
        ("6<think>\n\n</think>\n\n", r"\boxed{7}", "deepscaler", "7", 1),
    ]
    batch = scored(
        batch_of(tokenizer, *(case[:2] for case in cases)),
        tokenizer,
        rows=[case[2:4] for case in cases],
    )
    assert batch.scores.tolist() == pytest.approx([case[4] for case in cases])


def test_a_function_can_ask_for_the_prompt_and_the_messages(tokenizer, tmp_path):
    batch = batch_of(
        tokenizer, ("<|im_start|>Q", HARMONY), ("Q<think>", "Hm.</think>Paris<|im_start|>")
    )
    fields = scored(batch, tokenizer, function=ECHO, path=tmp_path).extras
    assert fields["solution_str"].tolist() == [HARMONY, "Hm.</think>Paris"]
    reply = {"role": "assistant", "content": "Paris", "reasoning_content": "Hm."}
    assert fields["prompt"].tolist() == [QUESTION] * 2
    assert fields["messages"].tolist() == [[*QUESTION, reply]] * 2

    own_values = (
        "def compute_score(prompt='own', **rest):\n"
        "    return {'score': 0, 'got': [prompt, *rest.items()]}"
    )
    options = ["custom_reward_function.prepend_prompt=true"]
    scores = scored(batch, tokenizer, *options, function=own_values, path=tmp_path)
    prompt, *rest = scores.extras["got"][0]
    assert (prompt, dict(rest)["solution_str"], len(rest)) == ("own", f"<|im_start|>Q{HARMONY}", 4)


def test_a_tools_output_earns_nothing(folder, tmp_path):  # noqa: F811
    calling = call("echo", text="\nAnswer: 42\n#### 42\n")
    batch, tokenizer, _ = run_agents(folder, [[calling, "Done."]] * 2 + [[calling, "Answer: 42"]])
    batch, rows = with_texts(batch, tokenizer), [("math_dapo", "42"), ("openai/gsm8k", "42")]
    assert scored(batch, tokenizer, rows=rows).scores.tolist() == [-1, 0, 1]
    fields = scored(batch, tokenizer, function=ECHO, path=tmp_path).extras
    assert "tool\n\nAnswer: 42" in fields["solution_str"][0]
    found = [message["role"] for message in fields["messages"][0]]
    assert found == ["user", "assistant", "tool", "assistant"]
    assert fields["messages"][0][1]["tool_calls"][0]["function"]["name"] == "echo"


def test_a_restarted_context_is_not_part_of_the_length(folder, tmp_path):  # noqa: F811
    (tmp_path / "agent.py").write_text(
        "async def run(row, conversation):\n"
        "    await conversation.generate()\n"
        "    conversation.restart([{'role': 'user', 'content': 'x' * 300}])\n"
        "    await conversation.generate()\n"
    )
    batch, tokenizer, _ = run_agents(
        folder, [["a" * 19, "b" * 19]], f"agent.path={tmp_path}/agent.py", tokens=128
    )
    limits = "{max_resp_len:128,overlong_buffer_cfg:{enable:true,len:16}}"
    penalty = f"reward={{reward_manager:{{name:dapo}},reward_kwargs:{limits}}}"
    batch = scored(with_texts(batch, tokenizer), tokenizer, penalty, function=ECHO, path=tmp_path)
    assert (batch.scores[0], batch.extras["extra_info"][0]["response_length"]) == (0, 40)
    assert batch.with_columns(mask=np.zeros_like(batch.mask)).response_lengths.tolist() == [40]


def test_a_reward_that_hangs_is_reported_at_once_and_given_up(tokenizer, tmp_path, messages):
    hangs = (
        "import asyncio\n"
        "async def compute_score():\n"
        f"    open('{tmp_path}/calls', 'a').write('x')\n"
        "    await asyncio.sleep(99)"
    )
    options = "reward={timeout_s:0.2,max_concurrent:8,max_retries:1,retry_wait_s:0}"
    with pytest.raises(StopError, match=r"retries did not mend.*took more than 0\.2 s"):
        scored(
            batch_of(tokenizer, *[("Q", "a")] * 4096),
            tokenizer,
            options,
            function=hangs,
            path=tmp_path,
        )
    assert "took more than" in messages.messages[0]
    assert len((tmp_path / "calls").read_text()) < 100


def test_one_slow_group_does_not_cost_the_batch(tokenizer, tmp_path):
    slow = (
        "import asyncio\n"
        "async def compute_score(solution_str):\n"
        "    return await asyncio.sleep(float(solution_str), 1)"
    )
    batch = batch_of(tokenizer, *[("Q", "99")] * 40, *[("R", "0")] * 200)
    options = "reward={timeout_s:0.2,max_concurrent:8,max_retries:1}"
    assert (
        scored(batch, tokenizer, options, function=slow, path=tmp_path).scores.tolist()
        == [0] * 40 + [1] * 200
    )


def test_retries_mend_a_reward_that_often_times_out(tokenizer, tmp_path):
    flaky = (
        "import asyncio, itertools\n"
        "calls = itertools.count()\n"
        "async def compute_score():\n"
        "    return await asyncio.sleep(0 if next(calls) % 4 else 99, 1)"
    )
    options = "reward={timeout_s:0.2,max_concurrent:32,max_failure_ratio:0.02,retry_wait_s:0}"
    batch = scored(
        batch_of(tokenizer, *[("Q", "a")] * 800), tokenizer, options, function=flaky, path=tmp_path
    )
    assert (batch.scores != 1).mean() <= 0.02


def test_an_episode_without_a_reward_is_a_loss_unless_its_turns_could_have_had_some(tmp_path):
    config, tokenizer = config_with(), Tokenizer(write_chat_model(tmp_path), config_with().model)
    traces = [
        Trace(rewards_turns=True),
        Trace(),
        Trace(rewards_turns=True, turn_rewards=[0.5, 1], reward=2),
    ]
    traces.append(Trace(ended_at_limit=True))
    batch = Batch.of_rows([([1], [2])] * 4).with_columns(
        traces=objects([replace(one, replies=1) for one in traces])
    )
    examples = {0: Example("row 1", [], "default", None, {}, "none")}
    with RewardClient(config.reward) as pool:
        result = Rewards(config.reward, pool, tokenizer).add_scores(
            batch, examples, FailedEpisodes()
        )
        assert result.scores.tolist() == [0, 0, 3.5, 0]
        assert result.extras["failure_kind"].tolist() == [None, "policy", None, "policy"]
        with pytest.raises(StopError, match="The agent gave no reward"):
            Rewards(config.reward, pool, tokenizer).add_scores(
                batch.take([1]), examples, FailedEpisodes()
            )


def test_a_length_penalty_counts_only_what_the_model_sampled(folder, tmp_path):  # noqa: F811
    calling = call("echo", text="a" * 20)
    batch, tokenizer, _ = run_agents(folder, [[calling, "Ok"]])
    sampled = len(calling) + len("Ok") + 2
    limit = f"max_resp_len:{sampled + 10},overlong_buffer_cfg:{{enable:true,len:20}}"
    penalty = f"reward={{reward_manager:{{name:dapo}},reward_kwargs:{{{limit}}}}}"
    batch = scored(with_texts(batch, tokenizer), tokenizer, penalty, function=ECHO, path=tmp_path)
    assert batch.lengths[0] > sampled + 20
    assert (batch.scores[0], batch.extras["extra_info"][0]["response_length"]) == (-0.5, sampled)


def test_huge_fields_and_fields_without_end_are_bounded(tokenizer, tmp_path, messages):
    function = (
        "def compute_score(solution_str):\n"
        "    huge = {}\n"
        "    if solution_str == '0':\n"
        "        huge = {'text': 'a' * 50_000_000, 'list': [1] * 10**6}\n"
        "    many = {f'{solution_str}/{n}': n for n in range(99)}\n"
        "    return huge | {'score': 1, **many, 'acc': 1}\n"
    )
    batch = scored(
        batch_of(tokenizer, *[("Q", str(n)) for n in range(9)]),
        tokenizer,
        function=function,
        path=tmp_path,
    )
    assert len(batch.extras) < 256
    assert batch.extras["acc"].tolist() == [1] * 9
    assert "are dropped" in messages.text
    assert batch.extras["text"][0].endswith("49,900,000 more characters were cut)")
    assert "was dropped" in batch.extras["list"][0]


def test_a_function_that_compares_responses_gets_the_sound_ones_together(tokenizer, tmp_path):
    function = (
        "def compute_score(solution_strs):\n"
        "    return [int(text) + len(solution_strs) for text in solution_strs]"
    )
    batch = batch_of(tokenizer, ("Q", "10"), ("Q", "x"), ("Q", "20"))
    assert scored(batch, tokenizer, function=function, path=tmp_path).scores.tolist() == [12, 0, 22]


def test_a_judge_that_is_down_is_no_loss_though_it_does_not_say_so(tokenizer, tmp_path):
    """The best and the worst response are still scored, since they never reach the judge."""
    (tmp_path / "reward.py").write_text(
        "import os\n"
        "def compute_score(solution_str):\n"
        "    if solution_str != 'good': return 2 * (solution_str == 'exact')\n"
        f"    assert not os.path.exists('{tmp_path}/down')\n"
        "    return 1"
    )
    function = f"custom_reward_function.path={tmp_path}/reward.py"
    config = config_with(function, "reward.num_workers=1").reward
    batch = batch_of(tokenizer, ("Q", "good"), ("Q", "exact"), ("Q", "bad"))
    with RewardClient(config) as pool:
        scorer = Rewards(config, pool, tokenizer)
        examples = {0: Example("", QUESTION, "chat", "", {})}
        assert scorer.add_scores(batch, examples, FailedEpisodes()).scores.tolist() == [1, 2, 0]
        (tmp_path / "down").touch()
        during = scorer.add_scores(batch, examples, FailedEpisodes())
    np.testing.assert_equal(during.scores, [np.nan, 2, 0])
    assert during.trainable.tolist() == [False, True, True]


def test_named_functions_are_added_to_a_reward_models_score(tokenizer, tmp_path):
    (tmp_path / "own.py").write_text("def brief(solution_str): return -len(solution_str)")
    functions = f"reward.functions=[{tmp_path}/own.py:brief]"
    config = config_with(functions, "reward.num_workers=1").reward
    examples = {0: Example("", QUESTION, "chat", None, {}, "model")}
    with RewardClient(config) as pool:
        scorer = Rewards(
            config, pool, tokenizer, model=lambda examples, texts: np.array([10.0, np.nan])
        )
        batch = scorer.add_scores(
            batch_of(tokenizer, ("Q", "abc"), ("Q", "a")), examples, FailedEpisodes()
        )
    assert batch.scores.tolist() == [7, 0]
    assert batch.extras["reward_model"][0] == 10
    assert "acc" not in batch.extras


@needs_peers
def test_a_reward_reads_the_thinking_that_the_template_has_dropped(tmp_path):
    (tmp_path / "agent.py").write_text(
        "def run(row, talk):\n"
        "    talk.generate()\n"
        "    talk.add('user', 'Sure?')\n"
        "    talk.generate()"
    )
    script = ["<think>\nHm.\n</think>\n\nIt is 7.", "Yes."]
    batch, _, _ = run_episodes(
        with_template(tmp_path, "qwen3"), [script], f"agent.path={tmp_path}/agent.py"
    )
    assert batch.traces[0].branches and all(text in batch.texts[0] for text in script)


def scored_traces(tokenizer, traces, failures=None, *options):
    config = config_with("reward.num_workers=1", *options).reward
    batch = Batch.of_rows([([1], [2])] * len(traces))
    batch = batch.with_columns(
        traces=objects([replace(one, replies=1) for one in traces]),
        texts=objects([""] * len(batch)),
    )
    examples = {0: Example("", [], "game", None, {}, "none")}
    with RewardClient(config) as pool:
        return Rewards(config, pool, tokenizer).add_scores(
            batch, examples, failures or FailedEpisodes()
        )


def test_stalling_costs_what_losing_does_and_keeps_the_points_also_after_a_resume(tokenizer):
    def game(*rewards, **ending):
        return Trace(rewards_turns=True, turn_rewards=list(rewards), **ending)

    first, resumed = FailedEpisodes(), FailedEpisodes()
    stalled = [game(3, 0, ended_at_limit=True), game(left_unfinished=True)]
    found = scored_traces(tokenizer, [game(3, 1), game(3, -1), *stalled], first).scores.tolist()
    assert found == [4, 2, 2, -1]
    resumed.resume(first.take_metrics())
    assert scored_traces(tokenizer, stalled, resumed).scores.tolist() == [2, -1]
    assert scored_traces(tokenizer, [game(3, 1), *stalled]).scores.tolist() == [4, 3, 0]


def test_no_reward_is_no_better_than_the_agents_worst_and_a_penalty_is_no_part_of_accuracy(
    tokenizer, tmp_path
):
    (tmp_path / "own.py").write_text("def brief(): return -0.5")
    traces = [Trace(reward=-1), Trace(), Trace(reward=1)]
    option = f"reward.functions=[{tmp_path}/own.py:brief]"
    assert scored_traces(tokenizer, traces, None, option).scores.tolist() == [-1.5, -1.5, 0.5]
    won = scored_traces(tokenizer, [Trace(rewards_turns=True, turn_rewards=[1])], None, option)
    assert won.extras["acc"].tolist() == [1]


def test_a_loss_is_the_worst_in_each_field_that_is_compared_and_has_no_vote(tokenizer):
    traces = [
        Trace(reward={"score": 1, "cost": 2, "gain": -3, "pred": 7}),
        Trace(failure="It has crashed."),
    ]
    extras = scored_traces(tokenizer, traces, FailedEpisodes(None, {"cost": -1, "gain": 1})).extras
    assert [extras[name][1] for name in ("cost", "gain", "pred")] == [2, -3, None]


def test_the_lowest_score_is_kept_when_two_threads_score_at_once():
    failures, row = FailedEpisodes(), Batch.of_rows([([1], [2])])
    lower = row.with_columns(scores=np.array([-5.0]))
    other = threading.Thread(target=failures.add, args=(lower, ["default"]))

    class Interrupted(np.ndarray):
        def min(self, initial):
            other.start()
            other.join(0.05)
            return np.asarray(self).min(initial=initial)

    failures.add(row.with_columns(scores=np.array([-1.0]).view(Interrupted)), ["default"])
    other.join()
    assert failures.lowest_score == -5
