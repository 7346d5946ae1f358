"""An agent's requests under each family's own chat template."""

import asyncio

import pytest

from rollout.chat.interface import RefusedError
from rollout.chat.request import Chat
from rollout.chat.template import written_call
from tests.end_to_end.test_agent_endpoint import assert_exact, branching_task
from tests.end_to_end.test_environments import own, three_environments
from tests.support.agents import assert_each_token_is_trained_once_in_its_context, open_episode
from tests.support.launches import GAP, ROLLOUT, ROOT, job_of, read_metrics, series, train
from tests.support.peers import needs_verifiers
from tests.support.tool_episodes import ARGUMENTS, QUESTION, TOOLS, as_the_template_writes_it
from tests.zoo.families import FAMILIES
from trainer.run.launch import launch


@pytest.mark.parametrize("family", FAMILIES)
def test_a_history_with_a_call_is_written_as_the_template_writes_it_and_then_extended(zoo, family):
    call = {
        "id": "toolu_1",
        "type": "function",
        "function": {"name": "look_up", "arguments": ARGUMENTS},
    }
    answer = {"role": "tool", "content": "Oslo", "tool_call_id": "toolu_1"}
    messages, script = [QUESTION, {"role": "assistant", "tool_calls": [call]}, answer], []
    with open_episode(zoo(family), script, tokens=9999, context=9999) as episode:
        tokenizer = episode.tokenizer

        def say():
            return asyncio.run(
                episode.conversation.complete(Chat.of(messages=messages, tools=TOOLS))
            )

        if not FAMILIES[family].tool_format:
            with pytest.raises(RefusedError, match="The chat template"):
                say()
            return
        [calling] = tokenizer.encode_rendered([written_call(tokenizer, {})])
        script += [[*calling, tokenizer.stop_ids[0]], [tokenizer.stop_ids[0]]]
        messages[0] = QUESTION if family != "r1_distill" else QUESTION | {"content": "Use look_up."}
        reply = say().message
        if messages[0] is QUESTION:
            assert list(episode.requests[0].prompt_ids) == as_the_template_writes_it(tokenizer)
        assert (reply["content"], reply["tool_calls"][0]["function"]["name"]) == ("", "probe_tool")
        messages += [
            reply,
            {"role": "tool", "content": "Bergen", "tool_call_id": reply["tool_calls"][0]["id"]},
        ]
        say()
    assert "Bergen" in tokenizer.backend.decode(episode.requests[1].prompt_ids)
    assert len(episode.trace.branches) == (family == "r1_distill"), (
        "only it rewrites an earlier tool's turn"
    )
    assert_each_token_is_trained_once_in_its_context(episode)


@pytest.mark.slow
@pytest.mark.parametrize("keeps_thinking", [True, False])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3", "gpt_oss", "gemma3"])
def test_the_gap_of_an_agent_that_branches(zoo, family, tmp_path, keeps_thinking):
    lengths = [
        "data.max_prompt_length=640",
        "data.max_response_length=384",
        "trainer.total_training_steps=1",
    ]
    launch(
        job_of(
            *branching_task(tmp_path, zoo(family)),
            *lengths,
            f"{ROLLOUT}.agent.keep_thinking={keeps_thinking}",
        )
    )
    assert_exact(read_metrics(tmp_path))


@pytest.mark.slow
@needs_verifiers
@pytest.mark.parametrize("family", ["qwen3_5", "gpt_oss", "gemma3"])
def test_a_mix_keeps_its_shares_and_its_tokens(zoo, family, tmp_path):
    train(
        *three_environments(tmp_path, zoo(family)),
        *own("agent", "data.max_response_length=256"),
        *own("digits", "data.max_prompt_length=640"),
        *own("words", f"data.train_files=verifiers:{ROOT}/examples/verifiers/pick_word.py"),
        *own("words", "data.generated_rows=20"),
        "data={max_prompt_length:640,train_batch_size:5}",
        "trainer={total_training_steps:2,val_before_train:false}",
    )
    metrics = read_metrics(tmp_path)
    for name in ("agent", "digits", "words"):
        assert series(metrics, f"source/{name}/share") == [0.2, 0.2]
    assert series(metrics, "source/agent/turns/mean") == [2, 2]
    assert max(series(metrics, GAP)) < 1e-3 and not any(series(metrics, "reward/failures"))
