"""The learning rate follows the data, also when a filter makes it end before the steps do."""

import json
import math

import pytest

from tests.support.launches import ACTOR, letter_task, read_metrics, resumed_copy, series, train

PEAK, EPOCHS, PROMPTS = 1e-3, 3, 66
# Only one prompt in four has responses whose scores differ.
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(map(ord, solution_str)) % 97 if extra_info["index"] % 4 == 0 else 0
"""
# A sampler that runs ahead draws while the update does, so the estimator stands in for it.
PLUGIN = """
import json, pathlib, random
import numpy as np
from trainer.plugins import register_estimator

def note_draws():
    with pathlib.Path(__file__).with_name("draws.jsonl").open("a") as file:
        print(json.dumps([random.random(), np.random.random()]), file=file)

@register_estimator("drawing")
def drawing(batch, config):
    note_draws()
    return (batch.spread(batch.scores - batch.scores.mean()),) * 2

class InTurn:
    def __init__(self, rows):
        self.taken = 0

    def choose(self, count):
        note_draws()
        self.taken += count
        return [row % 20 for row in range(self.taken - count, self.taken)]
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("schedule")
    (plugin := folder / "plugin.py").write_text(PLUGIN)
    line = [
        *letter_task(folder, tiny_model("llama"), REWARD),
        "data.train_batch_size=2",
        "data.val_files=[]",
        "algorithm.filter_groups.enable=true",
        f"trainer.total_epochs={EPOCHS}",
        "trainer.total_training_steps=null",
        f"{ACTOR}.optim.lr={PEAK}",
        f"{ACTOR}.optim.lr_scheduler_type=cosine",
        "trainer.save_freq=5",
        f"trainer.plugins=[{plugin}]",
        "algorithm.adv_estimator=drawing",
        f"data.sampler.class_path={plugin}",
        "data.sampler.class_name=InTurn",
    ]
    train(*line)
    draws = list(map(json.loads, (folder / "draws.jsonl").read_text().splitlines()))
    return folder, line, draws


def test_a_cosine_ends_with_the_data_and_goes_on_after_a_resume(run):
    folder, line, _ = run
    rates = series(read_metrics(folder), "actor/lr")
    assert 7 <= len(rates) <= 10 < PROMPTS // 2
    ideal = [PEAK * (1 + math.cos(math.pi * done / len(rates))) / 2 for done in range(len(rates))]
    assert rates == pytest.approx(ideal, abs=0.15 * PEAK) and rates[-1] < 0.05 * PEAK
    assert series(resumed_copy(line, folder, 5), "actor/lr")[-(len(rates) - 5) :] == rates[5:]


def test_the_global_generators_never_repeat_a_draw(run):
    numbers = [number for pair in run[2] for number in pair]
    assert len(set(numbers)) == len(numbers) > 30
