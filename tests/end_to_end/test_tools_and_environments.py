"""Whole runs with the tool loop, an MCP server and an environment class, and their secrets."""

import json
import sys

import pytest

from tests.support.launches import ACTOR, GAP, ROLLOUT, read_metrics, series, train
from tests.support.tasks import COLOCATED, SEPARATE, uneven_task

pytestmark = pytest.mark.slow
SECRETS = {"NAMED_API_KEY": "named-s3cret-value", "OTHER_API_KEY": "other-s3cret-value"}
KEYS = """
import os
def _keys():
    assert "OTHER_API_KEY" not in os.environ
    return os.environ["NAMED_API_KEY"]
"""
PARSER = """
from trainer.plugins import ToolCall, register_tool_parser

@register_tool_parser("both")
def both(text):
    return [ToolCall("near", {}), ToolCall("far", {})]
"""
SERVER = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("keys")
@server.tool()
def far() -> str:
    return _keys()
server.run()
"""
GAME = """
class Letters:
    def reset(self):
        self.steps = 0
    def step(self, action):
        self.steps += 1
        return _keys(), sum(map(str.isalpha, action)) / 10, self.steps == 2
"""


def run(folder, model, monkeypatch, *options):
    for name, value in SECRETS.items():
        monkeypatch.setenv(name, value)
    line = [
        *uneven_task(folder, model),
        f"{ROLLOUT}.agent.pass_env=[NAMED_API_KEY]",
        f"{ROLLOUT}.top_p=0.7",
        "data={train_batch_size:2,max_response_length:160}",
        f"{ACTOR}.optim.lr=1e-9",
    ]
    train(
        *line, f"trainer={{total_training_steps:3,rollout_data_dir:{folder}/run/dumps}}", *options
    )
    metrics = read_metrics(folder)
    assert max(series(metrics, GAP)) < 1e-3 and min(series(metrics, "actor/grad_norm")) > 0
    assert set(series(metrics, "reward/failures")) == {0}
    stored = b"".join(file.read_bytes() for file in (folder / "run").rglob("*") if file.is_file())
    assert b"<hidden>" in stored and b"s3cret" not in stored
    return metrics


def test_the_tool_loop_with_a_function_and_an_mcp_server(
    ray_cluster, tmp_path, tiny_model, monkeypatch
):
    (tmp_path / "tools.py").write_text(f"{KEYS}def near(): return _keys()")
    (tmp_path / "server.py").write_text(KEYS + SERVER)
    (tmp_path / "parser.py").write_text(PARSER)
    server = {"command": sys.executable, "args": [f"{tmp_path}/server.py"]}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"keys": server}}))
    options = [
        f"{ROLLOUT}.multi_turn={{enable:true,tool_processes:1,format:both,max_assistant_turns:2}}",
        f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/tools.py",
        f"{ROLLOUT}.multi_turn.mcp_config_path={tmp_path}/mcp.json",
        f"trainer.plugins={tmp_path}/parser.py",
    ]
    metrics = run(tmp_path, tiny_model(), monkeypatch, *SEPARATE, *options)
    assert set(series(metrics, "tool_call_counts/mean")) == {2}
    assert set(series(metrics, "tool_errors/exception")) == {0}


def test_an_environment_class(tmp_path, tiny_model, monkeypatch):
    (tmp_path / "game.py").write_text(KEYS + GAME)
    agent = f"{ROLLOUT}.agent={{path:{tmp_path}/game.py,max_processes:4}}"
    metrics = run(
        tmp_path, tiny_model(), monkeypatch, *COLOCATED, agent, "algorithm.adv_estimator=gae"
    )
    assert min(series(metrics, "critic/score/mean")) > 0
