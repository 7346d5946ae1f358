"""The agent service in a real process, which dies, freezes, raises and outlives nothing."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest

from config.errors import LostProcessError, UserError
from config.secrets import remember
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.environments.messages import Ended
from rollout.environments.service.client import AgentService
from rollout.episodes import Episode
from rollout.replica import ReplicaRollout, Slice
from tandem_internal.channel import Channel
from tests.rollout.environments.test_processes import alive, function
from tests.support.agents import (
    ScriptedEngine,
    row_of,
    run_episodes,
    service_on_thread,
    settings_for,
)
from tests.support.launches import ROOT
from tests.support.models import write_chat_model

SAMPLING = Sampling(900)
# It notes the ids of the service, the launcher, itself and a daemon, and then waits for a reply or
# for ever.
LINGERING = """
import os, psutil, subprocess, time
def run(row, conversation):
    daemon, file = subprocess.Popen(["setsid", "sleep", "999"]), row["extra_info"]["pids"]
    pids = psutil.Process().parents()[1].ppid(), os.getppid(), os.getpid(), daemon.pid
    open(file + ".new", "w").write(" ".join(map(str, pids)))
    os.rename(file + ".new", file)
    conversation.generate()
    time.sleep(999)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("service"))


def episode_of(number=0, **extra_info):
    return Episode(Prompt(number, np.array([number])), 0, row_of(extra_info))


def assert_all_end(pids):
    deadline = time.monotonic() + 20
    while alive(pids) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(pids.read_text().split()) == 4 and not alive(pids)


def lingering_requests(service, pids):
    """Start an episode of `LINGERING`, and return its rollout once the agent asks for a reply."""
    requests = service.open(SAMPLING, "test")
    requests.start([episode_of(pids=str(pids))])
    assert requests.take_changes(wait_s=60).added
    return requests


def test_it_gives_the_same_rows_as_a_thread_and_has_no_torch(folder, tmp_path):
    source = """
import psutil
def run(row, conversation):
    conversation.generate()
    conversation.add("user", "More.")
    conversation.generate()
    _launcher, _keeper, service, *_ = psutil.Process().parents()
    has_torch = any("libtorch" in part.path for part in service.memory_maps())
    return {"score": service.pid, "torch": has_torch}
"""
    arguments = folder, [["ab", "cd"], ["ef", "gh"]], function(tmp_path, source)
    (apart, *_) = run_episodes(*arguments, start=AgentService.start)
    (inside, *_) = run_episodes(*arguments)
    assert apart.token_ids.tolist() == inside.token_ids.tolist()
    assert apart.mask.tolist() == inside.mask.tolist()
    assert [text[:2] + text[-2:] for text in apart.texts] == ["abcd", "efgh"]
    assert inside.traces[0].reward == {"score": os.getpid(), "torch": True}
    assert not apart.traces[0].reward["torch"]
    assert not psutil.pid_exists(apart.traces[0].reward["score"])


def test_a_plugins_parser_runs_there_with_its_settings_and_the_runs_secrets(folder, tmp_path):
    (tmp_path / "plugin.py").write_text("""
import os
from config.secrets import redacted
from trainer.plugins import ToolCall, register_settings, register_tool_parser
@register_settings("calls")
class Calls:
    name: str = "default"
@register_tool_parser("own")
def own(text):
    return [ToolCall(Calls.name, {"pid": os.getpid(), "shown": redacted("It is x7Qp41zR9.")})]
""")
    source = """
def run(row, conversation):
    tools = [{"type": "function", "function": {"name": "given"}}]
    [call] = conversation.generate(tools=tools).tool_calls
    return {"score": 0, "name": call.name, **call.arguments}
"""
    remember("x7Qp41zR9")
    options = (
        f"trainer.plugins={tmp_path}/plugin.py",
        "plugins.calls.name=given",
        "multi_turn.format=own",
    )
    batch, _, _ = run_episodes(
        folder, [["a"]], function(tmp_path, source), *options, start=AgentService.start
    )
    call = batch.traces[0].reward
    assert (call["name"], call["shown"]) == ("given", "It is <hidden>.")
    assert call["pid"] != os.getpid()


def test_a_mistake_at_its_start_is_raised_and_leaves_no_process(folder, tmp_path):
    settings, _ = settings_for(folder, function(tmp_path, "import absent"))
    before = psutil.Process().children(recursive=True)
    with pytest.raises(UserError, match="line 1 fails on import"):
        AgentService.start(settings, folder)
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGKILL, "ended with signal SIGKILL.*dmesg"), (signal.SIGSTOP, "does not answer")],
)
def test_its_loss_is_raised_and_ends_its_agents(folder, tmp_path, number, cause):
    (settings, _), pids = settings_for(folder, function(tmp_path, LINGERING)), tmp_path / "pids"
    with closing(AgentService.start(settings, folder)) as service:
        requests = lingering_requests(service, pids)
        service._channel.socket.settimeout(0.5)  # A setting this low would not let it start.
        os.kill(int(pids.read_text().split()[0]), number)
        with pytest.raises(LostProcessError, match=cause):
            requests.take_changes(wait_s=0.5)
            requests.start([episode_of(1, padding="x" * 2**22)])
        assert_all_end(pids)


def test_it_ends_with_a_worker_that_is_killed(folder, tmp_path):
    settings, _ = settings_for(folder, function(tmp_path, LINGERING))
    worker = """
import socket, sys, time
sys.modules["torch"] = None
from tandem_internal.channel import Channel
from rollout.environments.service.client import AgentService
settings, folder, sampling, episode = Channel(socket.socket(fileno=0)).receive()
service = AgentService.start(settings, folder)
service.open(sampling, "test").start([episode])
time.sleep(999)
"""
    pids, (ours, theirs) = tmp_path / "pids", socket.socketpair()
    with (
        ours,
        theirs,
        subprocess.Popen([sys.executable, "-c", worker], cwd=ROOT, stdin=theirs) as process,
    ):
        Channel(ours).send((settings, folder, SAMPLING, episode_of(pids=str(pids))))
        while not pids.exists() and process.poll() is None:
            time.sleep(0.05)
        running = alive(pids)
        process.kill()
    assert len(running) == 4
    assert_all_end(pids)


def test_cancelling_an_episode_drops_its_request_and_ends_its_agent(folder, tmp_path):
    (settings, _), pids = settings_for(folder, function(tmp_path, LINGERING)), tmp_path / "pids"
    with closing(service_on_thread(settings, folder)) as service:
        requests = lingering_requests(service, pids)
        agent = psutil.Process(int(pids.read_text().split()[2]))
        requests.cancel([episode_of().id])
        assert requests.take_changes(wait_s=60).cancelled == [0]
        agent.wait(20)


def test_an_episode_that_ends_while_it_is_cancelled_is_left_out():
    ours, theirs = map(Channel, socket.socketpair())
    with closing(AgentService(ours, lambda _: "")) as service, closing(theirs):
        requests, episodes = service.open(SAMPLING, "test"), [episode_of(0), episode_of(1)]
        requests.start(episodes)
        theirs.send([(0, Ended(episode.id, Batch.of_rows([]))) for episode in episodes])
        requests.cancel([episodes[0].id])
        requests.take_changes(wait_s=1)
        assert requests.take_ended() == [episodes[1].id]


def test_a_rollout_keeps_what_arrives_while_another_one_runs(folder):
    settings, tokenizer = settings_for(folder)
    with closing(service_on_thread(settings, folder)) as service:
        training, validation = (
            ReplicaRollout(ScriptedEngine(tokenizer, [[name]]), service.open(SAMPLING, name))
            for name in ("ab", "cd")
        )
        order = Slice(SAMPLING, "test", [episode_of()], seconds=60)
        assert not len(training.run(replace(order, seconds=0)).ended)
        assert validation.run(order).ended.texts.tolist() == ["cd"]
        assert training.run(replace(order, started=[])).ended.texts.tolist() == ["ab"]
