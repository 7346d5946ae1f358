"""Whole runs of agents that speak an API, or play an environment, on real engines."""

import re

import numpy as np
import pytest

from config.errors import UserError
from tests.support.launches import (
    GAP,
    MODEL,
    ROLLOUT,
    job_of,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import CHAT_TEMPLATE, stopping_often, write_chat_model
from tests.support.vision import VISION_FAMILIES, noise, saved
from tests.zoo.test_vllm import in_a_new_process, provide_torchvision
from trainer import doctor
from trainer.run.launch import launch
from trainer.storage.episode_files import SavedStep
from trainer.storage.sample_files import read_sample

# Each sort of branch: a retry, a stop sequence, concurrent sub-agents in another API, and a
# summary.
BRANCHING = """
import asyncio, anthropic, openai

async def run(row, conversation):
    access = {"base_url": conversation.base_url, "api_key": conversation.api_key}
    client, other = openai.AsyncOpenAI(**access), anthropic.AsyncAnthropic(**access)

    async def ask(messages, **options):
        response = await client.chat.completions.create(
            model="any", messages=messages, max_tokens=6, **options
        )
        return response.choices[0].message

    def ask_other(tokens):
        return other.messages.create(model="any", messages=row["messages"], max_tokens=tokens)

    messages = [{"role": "system", "content": "Write only letters, please."}, *row["messages"]]
    await ask(messages, temperature=0)
    stopped = await ask(messages, stop=["\\ufffd", *"abcdefghijklmno"])
    messages += [stopped, {"role": "user", "content": "More."}]
    await asyncio.gather(ask_other(2), ask_other(3))
    messages += [await ask(messages), {"role": "user", "content": "Again."}]
    conversation.add_reward(0.25)
    await ask(messages)
    last = await ask([messages[0], {"role": "user", "content": "In short."}])
    return sum(map(str.isalpha, last.content + getattr(last, "reasoning_content", "")))
"""
LENGTHS = [
    "data.max_prompt_length=256",
    "data.max_response_length=256",
    "data.train_batch_size=2",
    f"{ROLLOUT}.n=3",
]


def branching_task(folder, model):
    (folder / "agent.py").write_text(BRANCHING)
    agent = f"{ROLLOUT}.agent={{path:{folder}/agent.py,max_processes:4}}"
    return [
        *letter_task(folder, model),
        agent,
        *LENGTHS,
        "data.val_files=null",
        "trainer.total_training_steps=2",
    ]


def assert_exact(metrics):
    assert max(series(metrics, GAP)) < 1e-3
    assert set(series(metrics, "reward/failures")) == {0}


@pytest.mark.parametrize(
    ("engine", "mode"),
    [
        ("hf", "sync"),
        pytest.param("vllm", "sync", marks=pytest.mark.slow),
        pytest.param("hf", "colocate_async", marks=pytest.mark.slow),
    ],
)
def test_an_agent_that_branches_is_trained_exactly_reported_and_replayed(
    tmp_path, messages, engine, mode
):
    task = branching_task(tmp_path, write_chat_model(tmp_path / "model"))
    task += [
        f"{ROLLOUT}.name={engine}",
        "algorithm.adv_estimator=gae",
        f"trainer.v1.trainer_mode={mode}",
    ]
    train(*task, "trainer.save_episodes=[1]", "actor_rollout_ref.actor.optim.lr=1e-7")
    metrics = read_metrics(tmp_path)
    assert_exact(metrics)
    assert metrics[1]["agent/branches/min"] >= 5
    assert metrics[1]["update_tokens/shared"] > metrics[1]["update_tokens/computed"]
    assert metrics[1]["critic/rewards/mean"] == pytest.approx(metrics[1]["critic/score/mean"])
    assert metrics[1]["critic/score/min"] % 1 == 0.25
    assert sum("The agent sets temperature" in line for line in messages.messages) == 1

    file = sorted((tmp_path / "run/episodes").iterdir())[0]
    episodes = SavedStep.read(file).episodes
    assert episodes.forks.any() and episodes.turn_rewards.sum() == 0.25 * len(episodes)
    fewest_tokens = episodes.row_sums(episodes.mask).min()
    assert fewest_tokens < 5 * 6 + 2 + 3, "the engine ends a reply at a stop sequence"
    generated = sum(series(metrics, "perf/engine/tokens"))
    assert generated == pytest.approx(2 * episodes.mask.sum(), rel=1 if "async" in mode else 0.1)
    [kept, *_] = read_sample(tmp_path / "run", 1, "train")
    assert len({exchange["branch"] for exchange in kept["exchanges"]}) >= 5
    if mode == "sync":
        train(*task, f"trainer.replay_episodes={file}", "actor_rollout_ref.actor.optim.lr=1e-7")
        replayed = read_lines(tmp_path / "run/replay/metrics.jsonl")[0]["data"]
        assert replayed["actor/grad_norm"] == pytest.approx(metrics[1]["actor/grad_norm"])


# A random model gives none of these forms by itself, and any failed assertion fails the episode.
DEMANDING = """
import json, typing, anthropic, openai, pydantic

class Pick(pydantic.BaseModel, extra="forbid"):
    x: typing.Literal["up", "down"]

def run(row, conversation):
    access = {"base_url": conversation.base_url, "api_key": conversation.api_key}
    client, other = openai.OpenAI(**access), anthropic.Anthropic(**access)
    chat = {"model": "any", "messages": row["messages"]}
    choices = client.chat.completions.parse(
        **chat, response_format=Pick, n=2, logprobs=True, top_logprobs=3
    ).choices
    for choice in choices:
        tokens = choice.logprobs.content
        assert "".join(one.token for one in tokens) == choice.message.content
        assert [(one.token, round(one.logprob, 4)) for one in tokens[0].top_logprobs] == [("{", 0)]
    with client.responses.stream(model="any", input="Pick.", text_format=Pick) as stream:
        assert stream.get_final_response().output_parsed.x
    tools = [{"name": name, "input_schema": Pick.model_json_schema()} for name in "ab"]
    forced = {"type": "tool", "name": "b", "disable_parallel_tool_use": True}
    with other.messages.stream(**chat, max_tokens=99, tools=tools, tool_choice=forced) as stream:
        [use] = stream.get_final_message().content
    assert use.name == "b" and Pick(**use.input)
    schema = {"type": "string", "minLength": 999}
    endless = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    with client.chat.completions.create(**chat, response_format=endless, stream=True) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    return sum(choice.message.parsed.x == "up" for choice in choices) + len(use.input["x"]) / 10
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_forced_calls_schemas_choices_and_streams_are_trained_as_they_were_sampled(
    tmp_path, engine
):
    without_thinking = CHAT_TEMPLATE.replace("m.content.split('</think>')[-1]", "m.content")
    task = branching_task(tmp_path, write_chat_model(tmp_path / "model", without_thinking))
    (tmp_path / "agent.py").write_text(DEMANDING)
    model = f"{MODEL}.override_config={{max_position_embeddings:1024}}"
    options = [
        "data.max_prompt_length=700",
        "trainer.total_training_steps=1",
        "trainer.save_episodes=[1]",
    ]
    train(*task, model, *options, f"{ROLLOUT}.name={engine}")
    assert_exact(metrics := read_metrics(tmp_path))
    assert metrics[1]["agent/branches/min"] == 5, "each choice and the closed stream are trained"
    episodes = SavedStep.read(next((tmp_path / "run/episodes").iterdir())).episodes
    assert episodes.row_sums(episodes.mask).min() < 256


ELIDING_COMMAND = """
import json, sys, openai

client = openai.OpenAI()
messages = json.load(sys.stdin)["messages"]
tools = [{"type": "function", "function": {"name": "look", "parameters": {"required": ["x"]}}}]

def ask():
    response = client.chat.completions.create(model="", messages=messages, tools=tools)
    return response.choices[0].message

while (reply := ask()).tool_calls:
    for message in messages[2:]:
        message["content"] = "(elided)"
    messages += [reply, {"role": "tool", "content": "Long output."}]
print(json.dumps({"score": len(messages)}))
"""


@pytest.mark.slow
def test_the_doctor_runs_the_agent_and_says_where_it_branches(tmp_path, capsys):
    (tmp_path / "command.py").write_text(ELIDING_COMMAND)
    task = [
        *letter_task(tmp_path, write_chat_model(tmp_path / "model")),
        *LENGTHS,
        f"{ROLLOUT}.agent.printed_score=true",
    ]
    doctor.main([*task, f"{ROLLOUT}.agent.command=python {tmp_path}/command.py"])
    out = capsys.readouterr().out
    assert "made 3 request(s)" in out
    assert "returned {'score': 5}" in out
    assert "has 2 branch(es)" in out
    cause = "message 2 (tool) reads '(elided)' where it read 'Long output.'"
    assert f"Request 3 begins a branch, since {cause}" in out
    with pytest.raises(UserError, match="1 check"):
        doctor.main([*task, f"{ROLLOUT}.agent.command=python -m absent"])
    assert "No module named absent" in capsys.readouterr().out


@pytest.mark.slow
def test_an_agent_that_scores_itself_is_rehearsed(tmp_path, capsys):
    task = branching_task(tmp_path, write_chat_model(tmp_path / "model"))
    doctor.main(
        ["--rehearse", *task, "custom_reward_function.path=null", "data.max_prompt_length=40"]
    )
    # The short context ends each episode before its reward. That is a loss, and does not stop the
    # run.
    assert re.search(
        r"went through training, save, resume\. [1-9]\d* episode\(s\) failed",
        capsys.readouterr().out,
    )


CAMERA = """
import numpy, PIL.Image

def photo(seed):
    pixels = numpy.random.default_rng(seed).integers(256, size=(40, 60, 3), dtype="uint8")
    return PIL.Image.fromarray(pixels)

async def run(row, conversation):
    from rollout.chat.tool_calls import ToolCall  # `trainer.plugins` has it too, but imports torch.
    await conversation.generate(max_tokens=3)
    conversation.add("user", await conversation.call_tool(ToolCall("look", {})))
    await conversation.generate(max_tokens=3)
    conversation.add("user", ["And this?", photo(len(row["messages"][0]["content"]))])
    await conversation.generate(max_tokens=3)
    anew = [{"role": "system", "content": "Look."}, *row["messages"]]
    await conversation.generate(anew, max_tokens=3)
    return numpy.random.random()

def look():
    return [photo(0), "Here."]

__all__ = ["look"]
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "engine", "in_rows"),
    [
        ("qwen3_vl", "hf", True),
        pytest.param("qwen3_vl", "vllm", False),
        *(pytest.param(family, "hf", False) for family in VISION_FAMILIES),
    ],
)
def test_tools_and_agents_show_images(tmp_path, tiny_model, monkeypatch, family, engine, in_rows):
    (tmp_path / "agent.py").write_text(CAMERA)
    task = [
        *letter_task(tmp_path, stopping_often(tmp_path, tiny_model(family))),
        *LENGTHS,
        "data.val_files=null",
    ]
    rows = [
        verl_row("<image>" * in_rows + "Say" * n) | {"images": [saved(noise(60, 40, n))] * in_rows}
        for n in (1, 2)
    ]
    write_parquet(tmp_path / "train.parquet", rows)
    task += [
        f"{ROLLOUT}.agent={{path:{tmp_path}/agent.py,images:true}}",
        f"{ROLLOUT}.name={engine}",
        f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/agent.py",
        "trainer.total_training_steps=1",
    ]
    config = job_of(*task, "trainer.save_episodes=[1]", "data.system_prompt=Use look.")
    if engine == "vllm":
        provide_torchvision(monkeypatch)
        in_a_new_process(launch, config)
    else:
        launch(config)
    assert_exact(read_metrics(tmp_path))
    episodes = SavedStep.read(next((tmp_path / "run/episodes").iterdir())).episodes
    assert {len(images) for images in episodes.images} == {2 + in_rows}
    for tokens, images in zip(episodes.split(episodes.token_ids), episodes.images, strict=True):
        assert len({*tokens[np.concatenate([image.places for image in images])]}) == 1
    with pytest.raises(UserError, match="takes no images"):
        train(*task, f"{MODEL}.path={tiny_model()}", "trainer.resume_mode=disable")
