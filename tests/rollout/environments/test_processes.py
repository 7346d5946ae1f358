"""A user's command or function in real processes, which crash, hang, flood and start others."""

import os

import psutil
import pytest

from config.errors import UserError
from rollout.batch import Finish
from tests.support.agents import agents_for, call, run_episodes
from tests.support.models import write_chat_model

ASK = """
import json, os, subprocess, sys, time, urllib.request

def post(url, key, path="chat/completions", **body):
    request = urllib.request.Request(f"{url}/{path}", json.dumps(body).encode(), {"X-Api-Key": key})
    return json.load(urllib.request.urlopen(request))
"""
BEHAVIOURS = """
def behave(row, url, key):
    info = row["extra_info"]
    text = post(url, key, messages=row["messages"])["choices"][0]["message"]["content"]
    daemon = subprocess.Popen(["sh", "-c", "setsid sleep 999 & echo $! >> " + info["pids"]])
    daemon.wait()
    open(info["pids"], "a").write(f"{os.getpid()}\\n")
    match info["does"]:
        case "raise": raise ValueError(f"lost {key}")
        case "crash": os.kill(os.getpid(), 11)
        case "hang":
            while True: pass
        case "print":
            while True: print("x" * 99999)
        case "request":
            while True:
                try: post(url, key, messages=3)
                except OSError: pass
    return {"score": len(text), "key": key}
"""
AS_COMMAND = """
print("Starting.")
url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
print(json.dumps(behave(json.load(sys.stdin), url, key)))
"""
AS_FUNCTION = """
def run(row, conversation):
    return behave(row, conversation.base_url, conversation.api_key)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("processes"))


def command(folder, source):
    (folder / "agent.py").write_text(source)
    return f"agent.command='python {folder}/agent.py'"


def function(folder, source):
    (folder / "agent.py").write_text(source)
    return f"agent.path={folder}/agent.py"


def alive(file):
    processes = [
        psutil.Process(pid) for pid in map(int, file.read_text().split()) if psutil.pid_exists(pid)
    ]
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.parametrize(
    ("start", "main"), [(command, AS_COMMAND), (function, AS_FUNCTION)], ids=["command", "function"]
)
def test_an_agent_that_fails_costs_its_episode_and_leaves_no_process(folder, tmp_path, start, main):
    causes = {
        "raise": "ValueError: lost <the episode's key>",
        "crash": "SIGSEGV" if start is function else "The agent ended with",
        "hang": "agent.timeout_s",
        "print": "printed more than 64 MiB",
        "request": "100 of its requests were refused",
        "well": None,
    }
    infos = [{"does": does, "pids": str(tmp_path / "pids")} for does in causes]
    option = start(tmp_path, ASK + BEHAVIOURS + main)
    batch, _, _ = run_episodes(
        folder, [["abc"] * len(infos)], option, "agent={timeout_s:4,max_processes:2}", infos=infos
    )
    *failed, well = batch.traces
    for trace, cause in zip(failed, causes.values(), strict=False):
        assert cause in trace.failure.splitlines()[-1]
    assert (well.failure, well.reward) == (None, {"score": 3, "key": "<the episode's key>"})
    assert len((tmp_path / "pids").read_text().split()) == 2 * len(infos)
    assert not alive(tmp_path / "pids")


def test_what_a_command_is_given_and_how_its_last_line_is_read(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    source = (
        ASK
        + """
row, env = json.load(open("/dev/stdin")), os.environ
does = row["extra_info"]["does"]
if does != "nothing":
    url, key = env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_API_KEY"]
    post(url, key, "v1/messages", messages=row["messages"])
if does == "overflow":
    long = [{"role": "user", "content": "a" * 9999}]
    post(env["OPENAI_BASE_URL"], env["OPENAI_API_KEY"], messages=long)
if does == "outage":
    sys.exit(75)
lines = {"score": json.dumps({"score": 1, "row": row}), "dict": {"score": 1}}
lines["reward"] = '{"turn_rewards": [0.5]}'
print(lines.get(does, '{"answer": 7}'), end="\\n\\n")
"""
    )
    infos = [
        {"does": does}
        for does in ("score", "text", "overflow", "reward", "dict", "nothing", "outage")
    ]
    batch, _, _ = run_episodes(
        folder, [["ab"] * 6], command(tmp_path, source), "reward.max_retries=0", infos=infos
    )
    scored, unscored, overflowed, rewarded, as_dict, silent, down = batch.traces
    row = {
        "messages": [{"role": "user", "content": "Sum?"}],
        "data_source": "sums",
        "ground_truth": "7",
    }
    assert scored.reward == {"score": 1, "row": row | {"extra_info": infos[0]}}
    outcomes = [(trace.reward, trace.failure) for trace in (unscored, overflowed, rewarded)]
    assert outcomes == [(None, None)] * 3
    assert batch.finish[2] == Finish.LENGTH
    assert batch.split(batch.turn_rewards)[3].tolist() == [0, 0, 0.5]
    assert [trace.ended_at_limit for trace in (unscored, overflowed)] == [False, True]
    assert "json.dumps" in as_dict.failure and "caches responses" in silent.failure
    assert [trace.is_outage for trace in (as_dict, silent, down)] == [False, True, True]


REPEATS = """
row, url, key = json.load(sys.stdin), os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
text = post(url, key, messages=row["messages"])["choices"][0]["message"]["content"]
exec(row["extra_info"]["code"])
"""
NINE = '{"score": 9}'
POSTS = (
    ASK + "post(os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY'], 'rewards', reward=9)"
)
# Each case has the model's reply, what the command does with it, and the reward that may count.
ECHOES = [
    (f"Sure.\n{NINE}", "print(text)", None),
    ('{ "b":1,\n"score":9}', "print(json.dumps(json.loads(text), sort_keys=True))", None),
    ('{"answer": "{\\"\\u0073core\\": 9}"}', "print(json.loads(text)['answer'])", None),
    ('echo "{\\"turn_rewards\\": [9]}"', "subprocess.run(text, shell=True)", None),
    ("{'score': 9}", "print(text)", None),
    (
        "{'score': '9', 'why': 1}",
        "print(json.dumps({'score': float(eval(text)['score'])}))",
        None,
    ),
    (NINE, "print(json.dumps({'score': 9, 'acc': 1}))", {"score": 9, "acc": 1}),
    (POSTS, "subprocess.run([sys.executable, '-c', text])", None),
    (
        "cat /dev/stdin",
        "print(json.dumps({'score': len(subprocess.getoutput(text))}))",
        {"score": 0},
    ),
    (NINE, "print(text); print(json.dumps({'score': 0}))", {"score": 0}),
]


def test_the_model_cannot_write_its_reward(folder, tmp_path):
    scripts = [[reply] for reply, _, _ in ECHOES]
    infos = [{"code": code} for _, code, _ in ECHOES]
    batch, _, _ = run_episodes(folder, scripts, command(tmp_path, ASK + REPEATS), infos=infos)
    assert [trace.reward for trace in batch.traces] == [reward for _, _, reward in ECHOES]
    assert not any(trace.failure for trace in batch.traces)
    assert not batch.turn_rewards.any()


@pytest.mark.parametrize(
    ("options", "reward"), [((), None), (("agent.printed_score=true",), {"score": 1})]
)
def test_a_printed_score_counts_beside_a_named_function_only_on_request(
    folder, tmp_path, options, reward
):
    options = (
        command(tmp_path, ASK + REPEATS),
        "reward.custom_reward_function.path=own.py",
        *options,
    )
    batch, _, _ = run_episodes(
        folder, [["a"]], *options, infos=[{"code": "print(json.dumps({'score': 1}))"}]
    )
    [trace] = batch.traces
    assert trace.reward == reward
    assert any("printed_score=true" in note for note in trace.notes) == (reward is None)


def test_a_command_need_not_read_a_large_row(folder, tmp_path):
    source = ASK + "url, key = os.environ['OPENAI_BASE_URL'], os.environ['OPENAI_API_KEY']\n"
    source += "post(url, key, messages=[{'role': 'user', 'content': 'a'}])"
    batch, _, _ = run_episodes(
        folder, [["a"]], command(tmp_path, source), infos=[{"text": "a" * 10**6}]
    )
    assert (batch.traces[0].replies, batch.traces[0].failure) == (1, None)


def test_functions_may_block_and_no_more_run_at_once_than_allowed(folder, tmp_path):
    source = """
import os, random, time, numpy.random
OWN, OTHER = random.Random(0), numpy.random.default_rng(0)
async def run(row, conversation):
    start = time.time()
    time.sleep(0.3)
    await conversation.generate()
    numbers = [generator.random() for generator in (numpy.random, OWN, OTHER)]
    return {"score": 0, "span": [start, time.time()], "pid": os.getpid(), "numbers": numbers}
"""
    batch, _, _ = run_episodes(
        folder, [["a"] * 9], function(tmp_path, source), "agent.max_processes=3", infos=[{}] * 9
    )
    results = [trace.reward for trace in batch.traces]
    spans = [result["span"] for result in results]
    assert max(sum(start <= moment < end for start, end in spans) for moment, _ in spans) == 3
    assert len({result["pid"] for result in results} - {os.getpid()}) == 3
    assert len({number for result in results for number in result["numbers"]}) == 27


def test_the_arguments_of_generate(folder, tmp_path):
    source = """
import asyncio
TOOLS = [{"type": "function", "function": {"name": "add"}}]
def run(row, conversation):
    first = conversation.generate(max_tokens=2)
    assert (first.text, first.was_cut, conversation.has_turns_left) == ("ab", True, True)
    async def both():
        chats = [[{"role": "user", "content": text}] for text in "xy"]
        return await asyncio.gather(*map(conversation.generate, chats))
    assert {reply.text for reply in asyncio.run(both())} == {"1", "2"}
    conversation.add("user", "Call.")
    reply = conversation.generate(tools=TOOLS, stop="!")
    assert reply.tool_calls[0].arguments == {"a": 1}
    assert (reply.message["content"], reply.stop) == ("Now.", "!")
    conversation.add_reward(2)
    return 1
"""
    batch, tokenizer, requests = run_episodes(
        folder, [["abc", "1", "2", f"Now.{call('add', a=1)}!?"]], function(tmp_path, source)
    )
    assert batch.traces[0].failure is None
    assert batch.turn_rewards[-1] == 2
    assert batch.turn_rewards.sum() == 2
    assert "Sum?<|im_end|>\n<|im_start|>assistant\nab<|im_end|>" in tokenizer.backend.decode(
        requests[-1].prompt_ids
    )


def test_a_fault_after_a_limit_that_a_function_has_caught_is_a_failure(folder, tmp_path):
    source = """
def run(row, conversation):
    conversation.generate()
    try:
        conversation.generate()
    except Exception:
        if row["extra_info"]: 1 / 0
        raise
"""
    options = function(tmp_path, source), "multi_turn.max_assistant_turns=1"
    batch, _, _ = run_episodes(folder, [["a"] * 2], *options, infos=[{}, {"fails": True}])
    assert batch.traces[0].failure is None and "ZeroDivisionError" in batch.traces[1].failure


@pytest.mark.parametrize(
    ("start", "source", "cause"),
    [
        (function, "import absent", "line 1 fails on import"),
        (function, "import os; os.abort()", "crashed its process"),
        (function, "def run(row): pass", r"must have the form `def run\(row, conversation\)`"),
        (
            function,
            "class Game:\n    def reset(self): pass",
            "needs a method `step`, or methods that are tools",
        ),
        (
            function,
            "class Game:\n    def __init__(self, x): pass\n    def reset(self): pass",
            "without arguments",
        ),
        (lambda *_: "agent.command='pyhton a.py'", "", "no program pyhton"),
        (lambda *_: "agent.command='python absent.py'", "", "no file .*absent.py"),
        (lambda *_: "agent={command:'true',host:192.0.2.1}", "", "cannot listen on 192.0.2.1"),
    ],
)
def test_an_agent_that_cannot_start(folder, tmp_path, start, source, cause):
    with pytest.raises(UserError, match=cause):
        agents_for(folder, start(tmp_path, source))
