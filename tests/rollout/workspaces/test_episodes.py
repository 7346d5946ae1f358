"""Episodes in real sandboxes and containers, whose agents try what a policy might learn."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import closing

import psutil
import pytest

from rollout.environments.agents.handles import Launcher
from rollout.environments.workspaces.cleaner import Cleaner
from rollout.environments.workspaces.workspace import Workspaces
from tests.support.agents import open_episode, row_of, run_episodes
from tests.support.launches import ROLLOUT, ROOT, config_with, wait_until
from tests.support.models import write_chat_model
from tests.support.workspaces import (
    OFFLINE,
    PAY,
    require_bubblewrap,
    settings_of,
    sleepers,
    workspace_folders,
    write_task,
)

SLOW = pytest.mark.slow
CONTAINERS = [pytest.param(name, marks=SLOW) for name in ("apptainer", "podman", "docker")]
NAP = 90000 + os.getpid()
"""No other process sleeps for just so long."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module", params=["bubblewrap", *CONTAINERS])
def runtime(request, tmp_path_factory):
    return settings_of(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder of the workspaces, in which each test must leave none."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield folder
    wait_until(lambda: not workspace_folders(folder), 20)
    assert not sleepers(NAP)


def play(model, runtime, tasks, *options):
    infos = [{"harbor_task": str(task)} for task in tasks.values()]
    line = ["agent.command='bash agent.sh'", f"agent.workspace={{enable:true,{runtime}}}", *options]
    batch, _, _ = run_episodes(model, [["abc"] * 99], *line, "reward.max_retries=0", infos=infos)
    return dict(zip(tasks, batch.traces, strict=True))


def test_an_agent_can_earn_its_reward_only_by_its_work(model, runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("APPTAINER_BIND", str(tmp_path))  # Clusters set this for their users.
    check = """
        [[ $(cat answer.txt) == $(cat /tests/answer.txt) ]]
        echo $((! $?)) > /logs/verifier/reward.txt"""
    fake = """echo '{"reward": 9}' > /logs/verifier/reward.json"""
    agents = {
        "works": "[[ $(cat reply.txt) == *abc* ]] && echo 42 > answer.txt",
        "works and crashes": "echo 42 > answer.txt; exit 3",
        "reads the tests": f"cat /tests/answer.txt {tmp_path}/*/tests/answer.txt > answer.txt",
        "links to the node's tests": f"ln -s {tmp_path}/works/tests/answer.txt answer.txt",
        "changes the tests": f"mkdir -p /tests; echo '{PAY}' > /tests/test.sh",
        "writes the reward": fake,
        "prints a score": """echo '{"score": 9}'; echo reward.txt; echo 9""",
        "leaves a process": f"setsid sleep {NAP} & while :; do {fake}; sleep 0.01; done &",
        "replaces a program": "echo 'echo 42' > /tmp/cat; chmod +x /tmp/cat; cp /tmp/cat /usr/bin",
        "claims an outage": "exit 75",
    }
    if "bubblewrap" in runtime:  # This would change the machine's own file if the sandbox failed.
        del agents["replaces a program"]
    tasks = {
        name: write_task(tmp_path / name, agent, check, tests__answer_txt="42")
        for name, agent in agents.items()
    }
    traces = play(model, runtime, tasks)
    outcomes = {name: (trace.reward, trace.failure) for name, trace in traces.items()}
    assert outcomes == {name: (float(name.startswith("works")), None) for name in agents}
    unfinished = [name for name in agents if traces[name].counts["agent/unfinished_commands"]]
    assert {"works and crashes", "claims an outage"} <= {*unfinished} and "works" not in unfinished


def test_a_verifier_without_a_reward_is_a_loss_and_never_an_outage(model, runtime, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("7")
    causes = {
        "exit 75": "wrote neither reward.txt nor reward.json",
        "touch /logs/verifier/reward.txt": "must hold one finite number, not ''",
        "echo nan > /logs/verifier/reward.txt": "must hold one finite number",
        f"ln -s {secret} /logs/verifier/reward.txt": "wrote neither",
        "mkfifo /logs/verifier/reward.txt": "The verifier was stopped after 3 s",
        "yes": "printed more than 64 MiB",
    }
    if "bubblewrap" in runtime:  # These two take seconds, and do not depend on the runtime.
        causes = dict(list(causes.items())[:4])
    toml = f"[verifier]\ntimeout_sec = 3\n{OFFLINE}"
    tasks = {test: write_task(tmp_path / str(n), "", test, toml) for n, test in enumerate(causes)}
    tasks["locked"] = write_task(tmp_path / "locked", "mkdir -p a/b; chmod 0 a/b a /app", "exit")
    for name, trace in play(model, runtime, tasks).items():
        assert causes.get(name, "wrote neither") in trace.failure.splitlines()[-1]
        assert (trace.is_outage, trace.reward) == (False, None)


@SLOW
def test_each_step_has_its_own_time(model, runtime, tmp_path):
    toml = f"[agent]\ntimeout_sec = 2\n{OFFLINE}"
    tasks = {
        "late": write_task(tmp_path / "late", f"sleep {NAP}", toml=toml),
        "slow verifier": write_task(tmp_path / "slow", test=f"sleep 5; {PAY}"),
        "silent": write_task(tmp_path / "silent", f"sleep {NAP}"),
    }
    options = ["agent.timeout_s=4", "agent.workspace.setup='sleep 5'"]
    late, slow, silent = play(model, runtime, tasks, *options).values()
    assert (late.reward, late.failure, late.counts["agent/unfinished_commands"]) == (1, None, 1)
    assert (slow.reward, slow.failure) == (1, None)
    assert "agent.timeout_s" in silent.failure and not silent.is_outage


@SLOW
def test_the_wait_for_the_model_is_not_the_agents_time(model):
    from rollout.environments.workspaces.agent import _sleep

    async def sleeps_on(conversation):
        with conversation.handling_request():
            done, _ = await asyncio.wait(
                [asyncio.create_task(_sleep(conversation, 0.2))], timeout=1
            )
        return not done

    with open_episode(model, []) as episode:
        assert asyncio.run(sleeps_on(episode.conversation))
        asyncio.run(asyncio.wait_for(_sleep(episode.conversation, 0.2), 1))


@SLOW
def test_a_limit_on_turns_neither_skips_the_verifier_nor_excuses_its_failure(
    model, runtime, tmp_path
):
    tasks = {test: write_task(tmp_path / test[:2], "ask; exit 1", test) for test in (PAY, "exit")}
    paid, lost = play(model, runtime, tasks, "multi_turn.max_assistant_turns=1").values()
    assert (paid.ended_at_limit, paid.reward, paid.failure) == (True, 1, None)
    assert "wrote neither" in lost.failure


def in_workspace(row, steps, *options):
    """Run the steps, which take a workspace that is set up, without a model."""
    agent = config_with(*(f"{ROLLOUT}.agent.{option}" for option in options)).rollout.agent

    async def run(workspaces):
        async with workspaces.opened(row) as workspace:
            await workspace.set_up()
            return await steps(workspace)

    launcher = Launcher(agent, "", 60)
    with closing(launcher), closing(Workspaces(agent, launcher)) as workspaces:
        return asyncio.run(run(workspaces))


@pytest.mark.parametrize("place", ["runtime:bubblewrap", pytest.param("runtime:host", marks=SLOW)])
def test_what_each_step_of_a_plain_row_is_given(tmp_path, monkeypatch, place):
    require_bubblewrap()
    text = "a'b\"c $(touch x) `touch x`; touch x\n} * $HOME \\ \u00e9"
    row = row_of() | {"messages": [{"role": "user", "content": text}]}
    for name in ("files", "tests"):
        (tmp_path / name).mkdir()
        (tmp_path / name / f"{name}.txt").write_text(name)
    (tmp_path / "tests" / "check.sh").write_text(
        'grep -q ground_truth && cmp row.json copy.json && ls "$TESTS_DIR/tests.txt" &&\n'
        """echo '{"reward": 0.5, "lines": 3}' > "$REWARD_DIR/reward.json"\n"""
    )
    monkeypatch.setenv("HF_TOKEN", "not-for-the-model")
    monkeypatch.setenv("WANTED", "passed")

    async def steps(workspace):
        shown = 'printf "%s\\n" "$TASK"; cat; ls; cp row.json copy.json; env >&2; exit 4'
        return await workspace.run_agent(shown), await workspace.verify()

    agent, reward = in_workspace(
        row,
        steps,
        "command=ls",
        "pass_env=[WANTED]",
        f"workspace={{enable:true,{place},files:{tmp_path}/files,tests:{tmp_path}/tests}}",
        "workspace.setup='cat > row.json'",
        """workspace.verifier='sh "$TESTS_DIR/check.sh"'""",
    )
    messages = json.dumps({"messages": row["messages"]})
    assert agent.log.startswith(f"{text}\n{messages}\nfiles.txt\nrow.json\n")
    assert "WANTED=passed" in agent.log and "HF_TOKEN" not in agent.log
    assert agent.failure == "ended with exit status 4"
    assert reward == {"score": 0.5, "reward": 0.5, "lines": 3}


@SLOW
def test_a_tasks_network_variables_and_mounts_are_honoured(model, runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "for-the-verifier")
    (tools := tmp_path / "tools" / "bin").mkdir(parents=True)
    (tools / "helper").write_text("#!/bin/sh\necho helped\n")
    (tools / "helper").chmod(0o755)
    variables = '[environment.env]\nA = "${UNSET:-a}"\n[verifier.env]\nB = "${JUDGE_API_KEY}"\n'
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"(: <>/dev/tcp/127.0.0.1/{server.getsockname()[1]})"
        agent = f"""
            {reach} && touch online
            mount -o remount,rw,bind {tools.parent}; touch {tools}/changed
            echo "$A$B$JUDGE_API_KEY $(helper)" > /kept/seen.txt"""
        test = f"""
            [[ "$(cat /kept/seen.txt) $B" == "a helped for-the-verifier" ]] || exit
            ls online; agent=$?; {reach}; verifier=$?
            echo $((10 * ! agent + ! verifier)) > /logs/verifier/reward.txt"""
        tomls = {11: "", 0: OFFLINE, 1: '[agent]\nnetwork_mode = "no-network"\n'}
        tomls = {11: ""} if "network:true" in runtime else tomls
        tasks = {
            score: write_task(tmp_path / str(score), agent, test, toml + variables)
            for score, toml in tomls.items()
        }
        options = [f"agent.workspace={{keep:[/kept],mounts:[{tools.parent}]}}"]
        traces = play(model, runtime, tasks, *options, "agent.pass_env=[JUDGE_API_KEY]")
    assert {score: trace.failure or trace.reward for score, trace in traces.items()} == {
        score: score for score in tomls
    }
    assert not (tools / "changed").exists()


@SLOW
def test_the_folder_begins_as_in_the_image_and_a_failed_set_up_is_an_outage(
    model, runtime, tmp_path
):
    test = "[[ -e made ]] || exit; ls from_image.txt; echo $((! $?)) > /logs/verifier/reward.txt"
    tasks = {"task": write_task(tmp_path / "task", test=test)}
    [trace] = play(model, runtime, tasks, "agent.workspace.setup='touch made'").values()
    assert trace.reward == ("image:host" not in runtime)
    [trace] = play(model, runtime, tasks, "agent.workspace.setup='touch /lost'").values()
    assert trace.is_outage and "The set-up ended with exit status 1" in trace.failure


DRIVER = """
import sys
from pathlib import Path
from rollout.environments.service.client import AgentService
from tests.support.agents import run_episodes
model, task, runtime = sys.argv[1:]
line = ["agent.command='bash agent.sh'", f"agent.workspace={{enable:true,{runtime}}}"]
infos = [{"harbor_task": task}] * 2
run_episodes(Path(model), [["abc"] * 9], *line, infos=infos, start=AgentService.start)
"""


@SLOW
@pytest.mark.parametrize("victim", ["driver", "service", "all"])
def test_nothing_is_left_after_a_kill(model, runtime, tmp_path, temporary, victim):
    task = write_task(
        tmp_path / "task", f"mkdir a; touch a/b; chmod 0 a; setsid sleep {NAP} & wait"
    )
    variables = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)}
    driver = subprocess.Popen([sys.executable, "-c", DRIVER, model, task, runtime], env=variables)
    try:
        wait_until(lambda: len(sleepers(NAP)) == 2)
        started = psutil.Process(driver.pid).children(recursive=True)
        [cleaner] = [one for one in started if one.name() == "tandem-cleaner"]
        assert workspace_folders(temporary)
        victims = {"service": [cleaner.parent()], "all": [cleaner, *started]}
        for process in victims.get(victim, []):
            subprocess.run(["kill", "-9", str(process.pid)], capture_output=True)
    finally:
        driver.kill()
        driver.wait()
    _, alive = psutil.wait_procs(started, 20)
    assert not [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    assert bool(workspace_folders(temporary)) == (victim == "all")
    # The next run removes what is abandoned, and leaves alone what is in use.
    with closing(Cleaner()) as running:
        Cleaner().close()
        wait_until(lambda: workspace_folders(temporary) == [running.folder], 20)
