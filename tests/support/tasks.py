"""Forms of the letter task: with images, with responses of uneven length, and with an agent."""

from tests.support.launches import RAY, ROLLOUT, letter_task, verl_row, write_parquet
from tests.support.models import stopping_often
from tests.support.vision import noise, saved

COLOCATED = ["trainer.v1.trainer_mode=colocate_async"]
SEPARATE = ["trainer.v1.trainer_mode=separate_async", RAY, "trainer.n_gpus_per_node=1"]
STALENESS = "training/off_policy/trajectory_staleness_worst/max"
UNEVEN = [
    "data.max_response_length=16",
    f"{ROLLOUT}.n=4",
    f"trainer.save_episodes={list(range(1, 61))}",
]
WAITING_AGENT = """
from rollout.chat.tool_calls import ToolCall  # `trainer.plugins` has it too, but imports torch.

async def run(row, talk):
    text = (await talk.generate()).text
    if talk.has_turns_left:
        seconds = 1.0 if row["extra_info"]["index"] % 11 == 3 else 0.0
        talk.add("user", await talk.call_tool(ToolCall("wait", {"seconds": seconds})))
        text += (await talk.generate()).text
    return min(1, sum(character.isascii() and character.isalpha() for character in text) // 2 / 4)
"""
WAITING_TOOL = """
import asyncio

async def wait(seconds: float):
    return await asyncio.sleep(seconds, "!")
"""


def image_task(folder, model):
    task = letter_task(folder, model)
    rows = [
        verl_row("<image>" * (n % 3) + "Say") | {"images": [saved(noise(60, 40, n))] * (n % 3)}
        for n in range(7)
    ]
    write_parquet(folder / "train.parquet", rows)
    write_parquet(folder / "val.parquet", rows[:4])
    return [*task, "data.max_prompt_length=96"]


def uneven_task(folder, model):
    return [*letter_task(folder, stopping_often(folder, model)), *UNEVEN]


def waiting_agent(folder):
    """Return the overrides of an agent that waits a second for its tool in some rows."""
    (folder / "agent.py").write_text(WAITING_AGENT)
    (folder / "tools.py").write_text(WAITING_TOOL)
    return [
        f"{ROLLOUT}.agent.path={folder}/agent.py",
        f"{ROLLOUT}.multi_turn={{function_tool_path:'{folder}/tools.py',format:hermes}}",
        "data.max_response_length=48",
    ]
