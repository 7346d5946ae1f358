"""Real agent harnesses, unchanged, train a tiny model through the recipe in examples/harnesses.

Each launch has a network of its own with nothing but loopback, a new home and a bare environment.
"""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest

from scripts.install_harnesses import HARNESSES, PACKAGES, is_installed
from tests.harnesses.policy import COMMANDS, QUESTION, RIGHT, WRONG, write_policy
from tests.support.hosts import Host
from tests.support.launches import (
    MODEL,
    ROLLOUT,
    ROOT,
    needs_vllm,
    read_lines,
    read_metrics,
    verl_row,
    write_parquet,
)
from tests.support.peers import needs_peers
from tests.support.workspaces import require_bubblewrap

EXAMPLES = ROOT / "examples" / "harnesses"
EPISODES = 8
pytestmark = [pytest.mark.slow, needs_peers]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def code(line):
    return f"<code>\n{line}\n</code>"


def dspy_call(name, **arguments):
    calls = json.dumps({"tool_calls": [{"name": name, "args": arguments}]})
    return f"<next_thought>\nGo.\n</next_thought>\n\n<tool_calls>\n{calls}\n</tool_calls>"


# The reply that runs COMMAND in each harness, and the reply that finishes.
REPLIES = {
    # Codex tells the model to use apply_patch, but provides it only under some settings.
    "codex": (call("exec_command", cmd="type apply_patch && COMMAND"), "Done."),
    "claude_code": (call("Bash", command="COMMAND"), "Done."),
    "mini_swe_agent": (
        call("bash", command="COMMAND"),
        call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"),
    ),
    "smolagents": (code('print(shell("COMMAND"))'), code('final_answer("Done.")')),
    "smolagents_tools": (call("shell", command="COMMAND"), call("final_answer", answer="Done.")),
    "pydantic_ai": (call("shell", command="COMMAND"), call("final_result", summary="Done.")),
    "dspy": (dspy_call("shell", command="COMMAND"), dspy_call("submit", summary="Done.")),
}


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    @functools.cache
    def folder(harness):
        # DSPy repeats its instructions between a result and the next reply.
        window = 768 if harness == "dspy" else 128
        return write_policy(tmp_path_factory.mktemp(harness), *REPLIES[harness], window)

    return folder


@pytest.fixture
def host(tmp_path):
    has_tools = all(map(shutil.which, ("ip", "unshare", "nsenter")))
    if not has_tools or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
        pytest.skip("network namespaces need root, iproute2 and util-linux")
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "LANG": "C.UTF-8"}
    environment |= {"PYTHON": sys.executable, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment |= dict.fromkeys(("HF_HUB_OFFLINE", "DO_NOT_TRACK", "VLLM_NO_USAGE_STATS"), "1")
    host = Host(None, environment | {"VLLM_HOST_IP": "127.0.0.1"})
    try:
        host.run("ip", "link", "set", "lo", "up")
        yield host
    finally:
        host.kill_processes()
        host.holder.kill()
        host.holder.wait()


@pytest.fixture
def train(host, policy, tmp_path):
    """Takes one step, and gives its metrics and its episodes."""

    def step(harness, *overrides, speaks=None, recipe=EXAMPLES / "run.sh"):
        if not is_installed(harness):
            pytest.skip(f"`make harnesses` has not installed {PACKAGES[harness]}")
        programs = HARNESSES / harness / "bin"
        variables = {"HARNESS": harness, "PATH": f"{programs}:{os.environ['PATH']}"}
        variables["AGENT_VENV"] = str(programs.parent)
        if (programs / "python").exists():
            variables["HARNESS_PYTHON"] = str(programs / "python")
        rows = write_parquet(tmp_path / "rows.parquet", [verl_row(QUESTION, RIGHT, "products")])
        line = [
            f"data={{train_files:{rows},val_files:null}}",
            "data={train_batch_size:1,max_response_length:1024}",
            f"{MODEL}.path={policy(speaks or harness)}",
            # The low temperature makes a slip of the tongue rare. The choice of command stays even.
            f"{ROLLOUT}={{name:hf,n:{EPISODES},temperature:0.3}}",
            f"{ROLLOUT}.agent.max_processes=4",
            "trainer={device:cpu,launcher:local,precision:fp32,n_gpus_per_node:1}",
            "trainer={total_training_steps:1}",
            "trainer={default_local_dir:run,rollout_data_dir:episodes}",
        ]
        print(host.run(recipe, *line, *overrides, cwd=tmp_path, env=variables).stdout)
        return read_metrics(tmp_path)[1], read_lines(tmp_path / "episodes" / "1.jsonl")

    return step


def assert_trained(metrics, episodes):
    assert len(episodes) == EPISODES
    for episode in episodes:
        # The launcher found the result in the folder, and the model was shown it after its command.
        result = RIGHT if episode["score"] else WRONG
        first, second = episode["exchanges"]
        assert COMMANDS[result] in first["text"]
        assert result in str(second["messages"])
        assert episode["trained_tokens"] == first["sampled_tokens"] + second["sampled_tokens"]
    assert {episode["score"] for episode in episodes} == {0, 1}
    assert metrics["agent/refused_requests"] == metrics["reward/failures"] == 0
    assert metrics["actor/grad_norm"] > 1e-3
    assert metrics["rollout_corr/log_prob_abs_diff"] < 1e-5
    # The harness's long prompt is computed once, and not once for each episode.
    assert metrics["update_tokens/shared"] > metrics["update_tokens/computed"]


@pytest.mark.parametrize("harness", PACKAGES)
def test_a_harness_uses_its_shell_and_gives_an_update(train, harness):
    metrics, episodes = train(harness)
    assert_trained(metrics, episodes)
    # DSPy rewrites its history at each turn. The others must go on from the sampled tokens.
    assert metrics["agent/branches/max"] == (2 if harness == "dspy" else 1)


def test_smolagents_also_trains_with_forced_tool_calls(train):
    python = HARNESSES / "smolagents" / "bin" / "python"
    command = f"{ROLLOUT}.agent.command='{python} {EXAMPLES}/run_smolagents.py ToolCallingAgent'"
    assert_trained(*train("smolagents", command, speaks="smolagents_tools"))


def test_mini_swe_agent_trains_on_a_harbor_task_without_a_launcher(train, tmp_path):
    require_bubblewrap()
    recipe = ROOT / "examples" / "harbor" / "run.sh"
    task = f"data.train_files={recipe.parent}/tasks/product"
    metrics, episodes = train("mini_swe_agent", task, recipe=recipe)
    assert_trained(metrics, episodes)
    assert metrics["agent/branches/max"] == 1 and "agent/unfinished_commands" not in metrics
    assert not list(tmp_path.glob("**/answer.txt"))


@needs_vllm
def test_codex_also_trains_on_vllm(train):
    assert_trained(*train("codex", f"{ROLLOUT}.name=vllm"))


def assert_lost(metrics, episodes):
    outcomes = [(episode["score"], episode["failure_kind"]) for episode in episodes]
    assert outcomes == [(0, "policy")] * 2
    assert metrics["reward/infrastructure_failures"] == 0


def test_a_cut_off_reply_fails_codex_and_is_a_loss(train):
    metrics, episodes = train("codex", "data.max_response_length=8", f"{ROLLOUT}.n=2")
    assert_lost(metrics, episodes)
    assert [episode["trained_tokens"] for episode in episodes] == [8, 8]


def test_a_misformatted_reply_fails_dspy_and_is_a_loss(train):
    metrics, episodes = train("dspy", f"{ROLLOUT}.n=2", speaks="codex")
    assert_lost(metrics, episodes)
    assert all("LM response" in episode["failure"] for episode in episodes)
