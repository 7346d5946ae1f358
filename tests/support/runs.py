"""Run folders with made-up contents, written by the code that a run writes them with."""

from types import SimpleNamespace

import numpy as np

from rollout.batch import Batch, objects
from tests.support.launches import config_with
from trainer.data.examples import Example
from trainer.monitoring.metrics_file import append_line
from trainer.storage.run_folder import RunFolder


class Prompts:
    """The text of a prompt is its first token."""

    tokenizer = SimpleNamespace(
        decode=lambda rows: [f"question {row[0]}" for row in rows],
        backend=SimpleNamespace(decode=str),
    )
    encoder = SimpleNamespace(with_system_prompt=list)

    def __getitem__(self, row):
        return Example(
            "a.jsonl, row 1", [{"role": "user", "content": "question"}], "sums", {"target": 7}, {}
        )

    def of(self, prompt):
        return self

    def row_in_data(self, row):
        return row


def scored(groups):
    """From one list of (text, score) for each prompt."""
    rows = [(prompt, *pair) for prompt, group in enumerate(groups) for pair in group]
    batch = Batch.of_rows([([prompt], [5, 6]) for prompt, _, _ in rows])
    scores = np.array([score for _, _, score in rows], dtype=float)
    return batch.with_columns(texts=objects([text for _, text, _ in rows]), scores=scores)


def write_run(path, steps, *overrides):
    """`steps` maps each step to its metrics."""
    with RunFolder(
        config_with(*overrides).with_values({"trainer.default_local_dir": str(path)})
    ) as folder:
        folder.rewind(None, "run0")
    for step, metrics in steps.items():
        append_line(folder.metrics, step, metrics)
    return folder
