"""What a reward function, a tool or an agent starts can be terminated, and ends with the driver."""

import subprocess
import sys

import psutil

from config.schema import RewardConfig
from config.schema.reward import RewardFunctionConfig
from reward.client import RewardClient
from tandem_internal.machine import stop_signals_blocked
from tests.support.launches import ROOT, wait_until

TERMINATES = """
import multiprocessing, os, signal, subprocess, time

def compute_score(solution_str):
    os.kill(os.getpid(), signal.SIGTERM)  # A scheduler sends this to every process of a job.
    os.kill(os.getppid(), signal.SIGTERM)
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    fork = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
    fork.start()
    fork.terminate()
    fork.join(10)
    return {"score": 1, "program": program.wait(10), "fork": fork.exitcode}
"""
LEAVES_CHILDREN = """
import os, subprocess, time

def start(file: str):
    daemon = subprocess.check_output("setsid sleep 99 >/dev/null & echo $!", shell=True)
    pids = os.getpid(), subprocess.Popen(["sleep", "99"]).pid, int(daemon)
    with open(file, "a") as noted:
        print(*pids, file=noted)
    time.sleep(99)

def compute_score(solution_str):
    start(solution_str)
"""
DRIVER = """
import asyncio, os, sys
from config.schema import MultiTurnConfig, RewardConfig
from config.schema.reward import RewardFunctionConfig
from reward.client import RewardClient
from rollout.environments.tools.client import ToolClient
from rollout.environments.agents.handles import AgentProcess, Launcher
from config.schema import AgentConfig

async def main(source, pids):
    command = f"cd {os.path.dirname(source)}; python -c 'import user; user.start(\\"{pids}\\")'"
    launcher = Launcher(AgentConfig(command=command), "", 60)
    AgentProcess(launcher, "key", os.open(os.devnull, os.O_RDONLY), False)
    tools = ToolClient(MultiTurnConfig(function_tool_path=source, tool_processes=1), 60)
    episode = {"request_id": "", "extra_fields": {}, "tools_kwargs": {}}
    function = RewardFunctionConfig(source)
    rewards = RewardClient(RewardConfig(num_workers=1, custom_reward_function=function))
    scored = asyncio.to_thread(rewards.score, [{"solution_str": pids}])
    await asyncio.gather(tools.call("start", {"file": pids}, episode), scored)

asyncio.run(main(*sys.argv[1:]))
"""


def test_a_reward_function_survives_a_stop_signal_but_can_terminate_its_children(tmp_path):
    (tmp_path / "user.py").write_text(TERMINATES)
    function = RewardFunctionConfig(f"{tmp_path}/user.py")
    with stop_signals_blocked():  # Ray's workers are started so.
        pool = RewardClient(RewardConfig(num_workers=1, custom_reward_function=function))
    with pool:
        assert pool.score([{"solution_str": ""}]) == [{"score": 1, "program": -15, "fork": -15}]


def test_nothing_outlives_a_driver_that_is_killed(tmp_path):
    source, pids = tmp_path / "user.py", tmp_path / "pids"
    source.write_text(LEAVES_CHILDREN)
    pids.touch()
    with subprocess.Popen([sys.executable, "-c", DRIVER, source, pids], cwd=ROOT) as driver:
        try:
            wait_until(lambda: len(pids.read_text().split()) == 9 or driver.poll() is not None)
            started = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        finally:
            driver.kill()
    assert len(started) == 9
    assert psutil.wait_procs(started, timeout=20)[1] == []
