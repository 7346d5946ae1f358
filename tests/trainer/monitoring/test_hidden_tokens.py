from types import SimpleNamespace

import numpy as np
from transformers import AutoTokenizer

from rollout.batch import Batch, objects
from rollout.kept_sets import KeptSets
from trainer.monitoring.hidden_tokens import without_secrets


def test_each_token_of_a_secret_is_replaced_and_no_longer_trained_on(
    tiny_model, monkeypatch, messages
):
    monkeypatch.setenv("JUDGE_KEY", "0sesame0")
    backend = AutoTokenizer.from_pretrained(tiny_model())
    texts = ["0sesame0 \N{SNOWMAN} 0sesame00sesame0", "sesame"]
    prompt, *responses = (
        backend.encode(text, add_special_tokens=False) for text in ["a 0sesame0 b", *texts]
    )
    batch = Batch.of_rows([(prompt, response) for response in responses])
    batch = batch.with_columns(texts=objects(texts), extras={"said": objects([[texts[0]], None])})
    kept = [
        KeptSets.of([np.int32(token).tobytes() for token in response]) for response in responses
    ]
    batch = batch.with_columns(kept_sets=objects(kept))
    hidden = without_secrets(batch, SimpleNamespace(backend=backend))
    assert hidden.kept_sets.tolist() == [None, kept[1]]
    stars = "*" * 8
    assert backend.decode(hidden.prompts[0].token_ids) == f"a {stars} b"
    found = list(map(backend.decode, hidden.split(hidden.token_ids)))
    assert found == [f"{stars} \N{SNOWMAN} {stars * 2}", "sesame"]
    assert backend.decode(hidden.trained(hidden.token_ids)) == " \N{SNOWMAN} sesame"
    assert "0sesame0" not in str([hidden.texts, hidden.extras])
    assert "a replay of them differs" in messages.text
    assert backend.decode(batch.token_ids) == "".join(texts), "the step trains on what was sampled"
