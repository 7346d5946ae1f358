"""Under each family's chat template: where a response stops, what SFT trains, and tool calls."""

import json

import pytest

from config.schema import PolicyModelConfig
from rollout.tokenizer import Tokenizer
from tests.support.launches import MODEL, job_of
from tests.support.tool_episodes import check_a_call_and_its_answer, tool_findings
from tests.zoo.families import FAMILIES
from trainer.data.splits import load_splits

pytestmark = pytest.mark.parametrize("family", FAMILIES)


def test_stop_ids(zoo, family):
    tokenizer = Tokenizer(zoo(family), PolicyModelConfig())
    assert set(map(tokenizer.backend.decode, tokenizer.stop_ids)) == set(FAMILIES[family].stops)
    found = tokenizer.decode(tokenizer.encode_rendered(["What is two plus two?"]))
    assert found == ["What is two plus two?"]


def test_sft_masks(zoo, family, tmp_path):
    turns = [("user", "One?"), ("assistant", "First."), ("user", "Two?"), ("assistant", "Second.")]
    messages = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages}))
    config = job_of(
        "--entry=sft",
        f"data.train_files={tmp_path}/rows.jsonl",
        f"{MODEL}.path=m",
        "data.max_length=2048",
    )
    tokenizer = Tokenizer(zoo(family), config.model, learns_turn_end=True)
    batch, decode = load_splits(config, tokenizer)[0].batch([0]), tokenizer.backend.decode
    trained = batch.token_ids[batch.mask].tolist()
    ends = [index for index, token in enumerate(trained) if token in tokenizer.stop_ids]
    assert len(ends) == 2 and ends[1] == len(trained) - 1
    assert decode(trained[: ends[0]]).endswith("First.")
    assert decode(trained[ends[0] + 1 : -1]).endswith("Second.")
    assert "?" not in decode(trained)
    last_row = decode(
        [*batch.prompts[batch.groups[-1]].token_ids, *batch.split(batch.token_ids)[-1][:-1]]
    )
    assert tokenizer.render(messages, add_generation_prompt=False).startswith(last_row)


def test_tool_calls(zoo, family, tmp_path, record_property):
    tokenizer, expected = Tokenizer(zoo(family), PolicyModelConfig()), FAMILIES[family].tool_format
    record_property("figure", f"`{expected}`" if expected else "none")
    verdict = tool_findings(tokenizer)[-1]
    if expected:
        assert (verdict.status, verdict.text) == ("pass", f"Calls are read as {expected}.")
        check_a_call_and_its_answer(tokenizer)
    else:
        assert verdict.status == "fail"
