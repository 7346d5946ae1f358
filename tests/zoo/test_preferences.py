"""Each family learns from preferences, and its reward model scores in transformers as it did."""

import pytest
import torch
import transformers as tf

from config.errors import UserError
from tests.support.launches import read_metrics, train
from tests.support.preference_runs import pair_rows, preference_task

pytestmark = pytest.mark.slow
ROWS = pair_rows(4)


def one_step(folder, model, entry):
    held_out = f"data.val_files={folder}/rows.jsonl"
    train(*preference_task(folder, model, ROWS, entry), held_out, "data.max_length=2048")
    return read_metrics(folder)[1], folder / "run/global_step_1/actor/huggingface"


def test_dpo(zoo, family, tmp_path):
    metrics, _ = one_step(tmp_path, zoo(family), "dpo")
    assert metrics["train/margin"] == pytest.approx(0, abs=1e-5)
    assert metrics["val/margin"] > 0.01


def test_reward_model(zoo, family, tmp_path):
    if (
        type(tf.AutoConfig.from_pretrained(zoo(family)))
        not in tf.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    ):
        with pytest.raises(UserError, match="sequence classifier"):
            one_step(tmp_path, zoo(family), "rm")
        return
    metrics, exported = one_step(tmp_path, zoo(family), "rm")
    # Some families' own tokenizer classes cannot read the zoo's vocabulary of bytes.
    tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(exported)
    classifier, report = tf.AutoModelForSequenceClassification.from_pretrained(
        exported, output_loading_info=True, dtype=torch.float32
    )
    assert not report["missing_keys"]
    for side in ("chosen", "rejected"):
        chats = [row["prompt"] + row[side] for row in ROWS]
        inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
        scores = [classifier(one["input_ids"]).logits.item() for one in inputs]
        assert sum(scores) / len(ROWS) == pytest.approx(metrics[f"val/{side}_reward"], abs=1e-5)
    assert metrics["val/margin"] > 1e-3
