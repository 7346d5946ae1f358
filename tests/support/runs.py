"""Run folders with made-up contents, written by the code that a run writes them with."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from rollout.batch import Batch, objects
from tests.support.launches import config_with
from trainer.data.examples import Example
from trainer.monitoring.metrics_file import append_line
from trainer.monitoring.recorder import Recorder
from trainer.storage.run_folder import RunFolder


class Prompts:
    """Rows whose prompt is "question N", where N is its first token."""

    tokenizer = SimpleNamespace(
        decode=lambda rows: [f"question {row[0]}" for row in rows],
        backend=SimpleNamespace(
            decode=lambda ids: "".join(map("<{}>".format, ids)), encode=lambda *_, **__: [0]
        ),
    )
    encoder = SimpleNamespace(with_system_prompt=list)
    store = SimpleNamespace(identities=np.arange(1))
    all_rows = np.arange(1)

    def __init__(self):
        self.by_environment = {"": self}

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
    prompts = {key: replace(prompt, row=key) for key, prompt in batch.prompts.items()}
    return batch.with_columns(
        prompts=prompts, texts=objects([text for _, text, _ in rows]), scores=scores
    )


def recorder_of(folder):
    return Recorder(config_with(), folder, Prompts(), Prompts())


def write_run(path, steps, *overrides):
    """`steps` maps each step to its metrics."""
    with RunFolder(
        config_with(*overrides).with_values({"trainer.default_local_dir": str(path)})
    ) as folder:
        folder.rewind(None, "run0")
    for step, metrics in steps.items():
        append_line(folder.metrics, step, metrics)
    return folder
