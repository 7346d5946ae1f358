"""Write preference rows, and load them as `tandem dpo` and `tandem rm` do."""

import json

from rollout.tokenizer import Tokenizer
from tests.support.launches import job_of
from trainer.data.splits import load_splits


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[turn % 2], "content": text} for turn, text in enumerate(texts)]


def reply(text, **fields):
    return [{"role": "assistant", "content": text, **fields}]


def splits_of(folder, model, rows, *overrides, entry="dpo"):
    """`rows` is a list, or a file."""
    file = folder / "rows.jsonl" if isinstance(rows, list) else rows
    if isinstance(rows, list):
        file.write_text("\n".join(map(json.dumps, rows)))
    line = [f"--entry={entry}", f"data.train_files={file}", f"model.path={model}", *overrides]
    config = job_of(*line)
    return load_splits(config, Tokenizer(model, config.model, learns_turn_end=True))


def token_lists(batch):
    """Each row's tokens, with its prompt."""
    rows = zip(batch.groups.tolist(), batch.split(batch.token_ids), strict=True)
    return [[*batch.prompts[group].token_ids.tolist(), *ids.tolist()] for group, ids in rows]
