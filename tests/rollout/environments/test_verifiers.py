"""Episodes of the real library verifiers, against a model that replies from a script."""

import json
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support.agents import call, run_episodes, trained_with_contexts
from tests.support.launches import ROOT
from tests.support.models import write_chat_model
from tests.support.peers import needs_verifiers

pytestmark = needs_verifiers
ENVIRONMENTS = ROOT / "tests" / "support" / "verifiers_environments"
OPTIONS = "agent.verifiers.env"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def play(folder, name, episodes, *options, **arguments):
    """Play each pair of a task's data and a script. The prompt is that of the script's row."""
    infos = [{"verifiers_task": json.dumps({"prompt": "Sum?"} | data)} for data, _ in episodes]
    return run_episodes(
        folder,
        [script for _, script in episodes],
        f"data.train_files=verifiers:{ENVIRONMENTS / name}.py",
        "reward.max_retries=0",
        *options,
        infos=infos,
        **arguments,
    )


def ending(trace):
    return trace.reward if not trace.failure else "outage" if trace.is_outage else "loss"


@contextmanager
def chat_server(reply, host="127.0.0.1"):
    """Give the URL of a model that always says `reply`, or fails with that status."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            message = {"role": "assistant", "content": reply}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            body = {"id": "1", "object": "chat.completion", "created": 1, "model": "m"}
            self.send_response(reply if isinstance(reply, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body | {"choices": [choice]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}/v1", requests
        finally:
            server.shutdown()


def test_rewards_become_the_score_and_no_failure_becomes_0(folder, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijklmnop12345678")
    with (
        chat_server("0.25") as (judge, _),
        chat_server("Perhaps.") as (unreadable, _),
        chat_server(500) as (broken, _),
        # Only the usual names of this machine count as local, so this stands for another.
        chat_server("1", host="127.0.0.2") as (unnamed, leaked),
        socket.socket() as closed,
    ):
        closed.bind(("127.0.0.1", 0))
        down = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        expected = [
            ({}, "7", {"score": 2.5, "correct": 1, "short": 1, "turns": 1}),
            ({}, "70", {"score": 0.25, "correct": 0, "short": 0.5, "turns": 1}),
            ({}, "seven", "loss"),
            ({"case": "hook"}, "7", "loss"),
            ({"case": "setup"}, "7", "outage"),
            ({"case": "judge", "url": judge}, "7", {"score": 1}),
            *[({"case": "judge", "url": url}, "7", "outage") for url in (unreadable, broken, down)],
            ({"case": "swallow", "url": unnamed}, "7", "outage"),
            ({"case": "cloud"}, "7", "outage"),
            ({"case": "script", "url": "numpy>=2"}, "7", {"correct": 0.5}),
            ({"case": "script", "url": "numpy<1"}, "7", "outage"),
            ({"case": "secret"}, "7", {"correct": 0}),
        ]
        episodes = [(data, [reply]) for data, reply, _ in expected]
        batch, tokenizer, requests = play(folder, "cases", episodes)
    for trace, (data, _, wanted) in zip(batch.traces, expected, strict=True):
        assert isinstance(ending(trace), type(wanted)), (data, trace.failure)
        is_right = wanted == ending(trace) or wanted.items() <= ending(trace).items()
        assert is_right, (data, trace.failure)
    failures = "\n".join(trace.failure or "" for trace in batch.traces)
    for cause in ("literal for int()", "have not named", "cloud sandbox prime", "needs numpy<1"):
        assert cause in failures
    assert not leaked
    # The row's own tokens are the context, and the model was offered no shell.
    assert not batch.restarts.any()
    assert not any("bash" in tokenizer.backend.decode(one.prompt_ids) for one in requests)


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True])
def test_tools_and_later_turns_keep_their_tokens(folder, is_shared):
    before = psutil.Process().children(recursive=True)
    # With tools the prompt is written anew, so the episodes share one script and take turns.
    amounts = [amount for first in range(4) for amount in (first, 10)]
    script = [reply for one in amounts for reply in (call("counter_add", amount=one), "Done.")]
    batch, tokenizer, requests = run_episodes(
        folder,
        [script],
        f"data.train_files=verifiers:{ENVIRONMENTS}/counter.py",
        "agent.max_processes=1",
        f"{OPTIONS}={{taskset:{{task:{{is_shared:{is_shared}}}}}}}",
        infos=[{"verifiers_task": '{"prompt": "Sum?"}'}] * 4,
    )
    assert [ending(trace) for trace in batch.traces] == [
        {"score": n + 10, "value": n + 10} for n in range(4)
    ]
    text = tokenizer.backend.decode(requests[-1].prompt_ids)
    assert "Once more." in text and "It is 13." in text and "Add to the counter." in text
    contexts = {tuple(request.prompt_ids) for request in requests}
    for row in range(4):
        trained = trained_with_contexts(batch, row)
        assert sum(sequence[:-1] in contexts for sequence in trained) == 4
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "limit", ["multi_turn.max_assistant_turns=1", f"{OPTIONS}={{player:{{max_turns:1}}}}"]
)
def test_an_episode_that_runs_out_of_turns_is_scored(folder, limit):
    batch, *_ = play(folder, "counter", [({}, [call("counter_add", amount=3)])], limit)
    assert ending(batch.traces[0]) == {"score": 3, "value": 3}


@pytest.mark.slow
def test_code_that_hangs_or_blocks_fails_only_its_own_episode(folder):
    cases = ["block", "plain", "hang", "block", "plain"]
    episodes = [({"case": case}, ["7"]) for case in cases]
    batch, *_ = play(folder, "cases", episodes, "agent.timeout_s=3")
    losses = [ending(trace) == "loss" for trace in batch.traces]
    assert losses == [case != "plain" for case in cases]
    assert batch.traces[1].reward["score"] == batch.traces[4].reward["score"] == 2.5


@pytest.mark.slow
def test_a_host_that_dies_is_an_outage_and_is_started_again(folder):
    episodes = [({"case": "exit"}, ["7"]), ({}, ["7"])]
    batch, *_ = play(folder, "cases", episodes, "agent.max_processes=1")
    assert ending(batch.traces[0]) == "outage" and "exit status 3" in batch.traces[0].failure
    assert batch.traces[1].reward["score"] == 2.5


@pytest.mark.slow
@pytest.mark.parametrize("reply", ["What is it?", 500])
def test_another_model_plays_the_user(folder, reply):
    with chat_server(reply) as (url, requests):
        user = f"{{model:other,max_turns:2,client:{{type:eval,base_url:'{url}'}}}}"
        options = f"{OPTIONS}={{id:user-sim,user:{user}}}"
        batch, *_ = play(folder, "cases", [({}, ["1", "7"])], options)
    [trace] = batch.traces
    if reply == 500:
        assert ending(trace) == "outage"
    else:
        assert (trace.reward["score"], trace.reward["user_turns"]) == (2.5, 2)
        assert trace.replies == 2 and {request["model"] for request in requests} == {"other"}


@pytest.mark.slow
def test_several_runs_of_the_model_cannot_share_a_score(folder):
    batch, *_ = play(folder, "cases", [({}, ["1", "7"])], f"{OPTIONS}={{id:best-of-n,n:2}}")
    assert ending(batch.traces[0]) == "outage" and "2 times" in batch.traces[0].failure
