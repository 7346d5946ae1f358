"""Whole runs with images, tools and a user's agent loop."""

import pytest

from tests.support.launches import (
    GAP,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    read_metrics,
    series,
    train,
    write_parquet,
)
from tests.support.models import stopping_often
from tests.support.tasks import image_task
from tests.support.vision import VISION_FAMILIES
from trainer import doctor

pytestmark = pytest.mark.usefixtures("ray_cluster")
PARSER = """
from trainer.plugins import ToolCall, register_tool_parser

@register_tool_parser("always")
def always(text):
    return [ToolCall("count" if len(text) % 2 else "absent", {"text": text})]
"""
AGENT = """
async def run(row, talk):
    first = await talk.generate()
    if row["extra_info"]["index"] == 3:
        raise ValueError("unlucky")
    if not talk.has_turns_left:
        return 0
    talk.restart([{"role": "user", "content": first.text[:3]}])
    text = first.text + (await talk.generate()).text
    return sum(character.isascii() and character.isalpha() for character in text) / 6
"""


@pytest.mark.slow
def test_ppo_with_images_and_tools_on_two_workers(tmp_path, tiny_model):
    (tmp_path / "tools.py").write_text("def count(text: str) -> int:\n    return len(text)")
    (tmp_path / "parser.py").write_text(PARSER)
    task = image_task(tmp_path, stopping_often(tmp_path, tiny_model("qwen3_vl")))
    (tmp_path / "reward.py").write_text(
        "def compute_score(extra_info):\n"
        "    return {'score': extra_info['num_turns'], 'calls': len(extra_info['tool_rewards'])}"
    )
    options = [
        f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/tools.py",
        f"{ROLLOUT}.multi_turn={{enable:true,format:always}}",
        f"{ROLLOUT}.multi_turn={{max_assistant_turns:3,max_tool_response_length:4}}",
        f"trainer.plugins={tmp_path}/parser.py",
        "data.max_response_length=64",
        "algorithm.adv_estimator=gae",
        "trainer={launcher:ray,n_gpus_per_node:2,total_training_steps:2}",
        f"{ROLLOUT}.n=2",
    ]
    train(*task, *options)
    metrics = read_metrics(tmp_path)
    assert max(series(metrics, GAP)) < 1e-3
    step = metrics[1]
    assert step["num_turns/max"] == 6
    assert step["critic/score/mean"] == pytest.approx(step["num_turns/mean"])
    assert step["reward/calls/mean"] == pytest.approx(step["tool_call_counts/mean"])
    assert 0 < step["tool_errors/unknown"] < 14 * step["tool_call_counts/mean"]
    assert "val-aux/tool_call_counts/mean" in metrics[0]


@pytest.mark.slow
def test_a_users_loop_learns_from_the_reward_it_returns(tmp_path, tiny_model, messages):
    (tmp_path / "agent.py").write_text(AGENT)
    task = [
        *letter_task(tmp_path, stopping_often(tmp_path, tiny_model())),
        f"{ROLLOUT}.agent.path={tmp_path}/agent.py",
        "custom_reward_function.path=null",
        "data.val_files=null",
        "data.max_response_length=16",
    ]
    write_parquet(
        tmp_path / "train.parquet", [{"prompt": f"Say {n}", "index": n} for n in range(7)]
    )
    train(*task)
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert set(series(metrics, "reward/failures")) == {8}
    assert sum("ValueError: unlucky" in line for line in messages.messages) == 1


@pytest.mark.slow
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_grpo_learns_with_images_and_is_rehearsed(tmp_path, tiny_model, capsys, family):
    task = image_task(tmp_path, tiny_model(family))
    train(*task)
    assert_reward_rises(read_metrics(tmp_path))
    doctor.main(["--rehearse", *task])
    assert "went through training, validation, save, resume" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_goes_on_after_the_process_that_serves_its_agents_is_killed(
    tmp_path, tiny_model, messages
):
    (tmp_path / "agent.py").write_text(f"""
import pathlib, psutil
def run(row, talk):
    folder = pathlib.Path("{tmp_path}")
    if list(folder.glob("run/global_step_1")) and not (folder / "killed").exists():
        (folder / "killed").touch()
        parents = psutil.Process().parents()
        next(one for one in parents if "service.process" in " ".join(one.cmdline())).kill()
    return len(talk.generate().text)
""")
    task = [
        *letter_task(tmp_path, tiny_model()),
        f"{ROLLOUT}.agent={{path:{tmp_path}/agent.py,max_processes:1}}",
    ]
    trainer = "trainer={launcher:ray,total_training_steps:3,save_freq:1}"
    train(*task, trainer, "data.val_files=null", f"{ROLLOUT}.n=2")
    assert max(read_metrics(tmp_path)) == 3
    cause = "serves the agents ended with signal SIGKILL"
    assert sum(cause in line for line in messages.messages) == 1
