"""A mixture has its exact shares in every batch, and no resume repeats or skips a row."""

import json
from pathlib import Path

import numpy as np
import pytest

from config.schema import DataConfig, TrainerConfig
from config.schema.environments import Membership
from tests.support.launches import (
    job_of,
    read_metrics,
    resumed_copy,
    series,
    sft_task,
    write_parquet,
)
from trainer.curriculum.order import Order
from trainer.run.launch import launch
from trainer.storage.checkpoint import Progress
from trainer.storage.upgrade import upgraded

DATA_SETS = np.repeat([0, 1, 2], [60, 30, 30])


class WeightedRows(list):
    """Each row is the number of its data set."""

    membership = Membership()

    def data_sets(self):
        return np.array(self)


def order_of(weights, start, batch_size=8):
    data = DataConfig(
        train_files=["a", "b", "c"], train_weights=weights, train_batch_size=batch_size, seed=1
    )
    return Order(WeightedRows(DATA_SETS), data, TrainerConfig(), 1, start)


def take(order, count):
    return [draw.row for draw in order.draw(count, step=1)]


@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        ([2, 1, 1], [4, 2, 2]),
        ([0.1, 0.3, 0.6], [1, 3, 6]),
        ([1 / 3, 1 / 6, 1 / 2], [4, 2, 6]),
        ([7, 7, 7], [1, 1, 1]),
    ],
)
@pytest.mark.parametrize("start", [0, 5, 10**9 + 1])
def test_every_batch_that_the_weights_divide_has_the_exact_shares(weights, shares, start):
    order = order_of(weights, Progress(0, start, mixture_draws=[start // 3] * 3), sum(shares))
    for _ in range(40):
        assert np.bincount(DATA_SETS[take(order, sum(shares))]).tolist() == shares


# Release 0.1.0 gave these rows in its first three batches.
OF_FORMAT_3 = [
    80,
    58,
    99,
    25,
    44,
    64,
    24,
    104,
    67,
    31,
    93,
    27,
    16,
    82,
    28,
    111,
    83,
    3,
    62,
    6,
    103,
    74,
    15,
    109,
]


@pytest.mark.parametrize("first_weights", [[2, 1, 1], [1, 4, 1]])
def test_a_checkpoint_of_format_3_goes_on_twice_without_repeating_or_skipping_a_row(first_weights):
    rows = list(OF_FORMAT_3)
    assert np.bincount(DATA_SETS[rows]).tolist() != [12, 6, 6]
    stored = {"format": 3, "config": {"data": {"train_weights": [2, 1, 1]}}}
    stored["progress"] = {"step": 3, "prompts_drawn": len(rows), "backlog": {}}
    record = upgraded("checkpoint", json.dumps(stored).encode(), Path("checkpoint.json"))
    progress = Progress.of(record["progress"])
    for weights, count in ((first_weights, 16), ([1, 1, 2], 200)):
        order = order_of(weights, progress)
        rows += take(order, count)
        progress = Progress(**order.state_dict())
    for number, size in enumerate(np.bincount(DATA_SETS)):
        own = [row for row in rows if DATA_SETS[row] == number]
        assert len(set(own[:size])) == size


def test_a_launch_resumes_a_mixture_whose_weights_have_changed(tmp_path, tiny_model):
    """Rows differ in length, so the trained tokens tell whether each was trained once."""
    files = [
        write_parquet(
            tmp_path / f"{name}.parquet", [{"question": "Q", "answer": "x" * n} for n in lengths]
        )
        for name, lengths in (("a", (1, 2, 4, 8)), ("b", (16, 32, 64, 128)))
    ]
    line = [
        "--entry=sft",
        *sft_task(tmp_path, tiny_model("llama")),
        f"data.train_files={json.dumps(list(map(str, files)))}",
    ]
    line += [
        "data.val_fraction=0",
        "data.train_batch_size=4",
        "data.max_length=200",
        "trainer.total_epochs=1",
    ]
    launch(job_of(*line, "data.train_weights=[3,1]", "trainer.total_training_steps=1"))
    second = resumed_copy([*line, "data.train_weights=[1,3]"], tmp_path, 1)
    tokens = [
        series(metrics, "train/trained_tokens")[-1] for metrics in (read_metrics(tmp_path), second)
    ]
    assert sum(tokens) == 255 + 8
