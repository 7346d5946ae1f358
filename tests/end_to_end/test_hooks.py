"""The hooks of docs/api.md, with that page's own examples."""

import json
import re

import numpy as np
import pytest
import torch

from config.errors import StopError, UserError
from tests.support import naive
from tests.support.launches import (
    ACTOR,
    ROLLOUT,
    ROOT,
    job_of,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
)
from tests.support.models import stock_model
from tests.support.workers import RecordingWorker, local_workers
from trainer import main_ppo, report
from trainer.algorithms.columns import with_declared_columns
from trainer.plugins import load_plugins

EXAMPLES = dict(
    re.findall(r"(?ms)^cat > (\S+) <<'END'\n(.*?)^END$", (ROOT / "docs/api.md").read_text())
)
SMALL = [
    "data.train_batch_size=3",
    f"{ROLLOUT}.n=4",
    "data.val_files=null",
    "trainer.total_training_steps=2",
]
RECORDING = """
import json
from trainer.plugins import register_callback

@register_callback("record")
def record(step):
    rows = [int(one["input"].split()[1].strip("!</s>a:")) for one in step.episodes[::4]]
    with open(__file__ + ".log", "a") as file:
        print(json.dumps(rows), file=file)
    if step.number == 3:
        step.save()
"""
VERLS_SAMPLER = """
import random
from verl import DataProto
from verl.experimental.dataset.sampler import AbstractCurriculumSampler

class Reversed(AbstractCurriculumSampler):
    def __init__(self, data_source, data_config):
        self.data_source, self.seen, self.epochs = data_source, 0, 0
        assert data_config.train_batch_size == 3

    def __iter__(self):
        self.epochs += 1
        return reversed(range(self.epochs, len(self.data_source)))

    def update(self, batch: DataProto):
        indices = batch.non_tensor_batch["index"].tolist()
        assert self.epochs == 1 and indices[::4] == [22 - self.seen - n for n in range(3)], indices
        assert batch.batch["token_level_scores"].sum(-1).shape == (12,)
        self.seen += 3
"""
COUNTING_SAMPLER = """
class Counting:
    def __init__(self, rows):
        self.given = 0

    def choose(self, count):
        self.given += count
        return [n % 23 for n in range(self.given - count, self.given)]

    def update(self, results):
        with open(__file__ + ".log", "a") as file:
            print(*(one.row for one in results), file=file)
"""


@pytest.fixture
def task(tmp_path, tiny_model):
    for name, text in (EXAMPLES | {"record.py": RECORDING, "verls.py": VERLS_SAMPLER}).items():
        (tmp_path / name).write_text(text)
    return [*letter_task(tmp_path, tiny_model()), *SMALL]


def test_a_plugins_setting_is_checked_swept_stored_and_compared(task, tmp_path):
    task += [
        f"trainer.plugins={tmp_path}/focal.py",
        f"{ACTOR}.policy_loss.loss_mode=focal",
        "trainer.total_training_steps=1",
    ]
    for wrong, cause in [
        ("power=-1", "must be at least 0"),
        ("power=x", "must be a number"),
        ("powr=1", "Did you mean plugins.focal.power"),
    ]:
        with pytest.raises(UserError, match=cause):
            job_of(*task, f"plugins.focal.{wrong}")
    main_ppo.main(["-m", *task, "plugins.focal.power=0,400"])
    norms = [
        read_lines(tmp_path / f"run/{job}/metrics.jsonl")[-1]["data"]["actor/grad_norm"]
        for job in (0, 1)
    ]
    assert norms[1] < norms[0] / 2
    stored = json.loads((tmp_path / "run/1/run.json").read_text())["config"]
    assert stored["plugins"] == {"focal": {"power": 400}}
    report.main([str(tmp_path / "run")])
    assert "<td>plugins.focal.power</td>" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(UserError, match=r"changed: plugins\.focal\.power: 400\.0 -> 2\.0"):
        train(*task, f"trainer.default_local_dir={tmp_path}/run/1")


@pytest.mark.parametrize("launcher", ["local", pytest.param("ray", marks=pytest.mark.slow)])
def test_what_is_declared_is_computed_and_nothing_else(task, tmp_path, launcher):
    task += [
        f"trainer.plugins=[{tmp_path}/needs.py,{tmp_path}/focal.py]",
        f"trainer.launcher={launcher}",
    ]
    for number, (options, phases) in enumerate(
        [
            ([f"{ACTOR}.policy_loss.loss_mode=focal", "plugins.focal.power=1"], set()),
            (["algorithm.adv_estimator=curious"], {"old_log_prob"}),
            ([f"{ACTOR}.policy_loss.loss_mode=anchored"], {"ref"}),
        ]
    ):
        train(*task, *options, f"trainer.default_local_dir={tmp_path}/{number}/run")
        step = read_metrics(tmp_path / str(number))[2]
        assert {phase for phase in ("old_log_prob", "ref") if f"timing_s/{phase}" in step} == phases
        assert step["actor/grad_norm"] > 0


DECLARING = """
from trainer.plugins import register_column, register_policy_loss

@register_column("place")
def place(batch):
    return batch.token_ids / 100

@register_policy_loss(
    "declaring", needs_entropy=True, needs_ref_log_probs=True, columns=["place", "level"]
)
def declaring(inputs, config):
    weights = inputs.ref_log_probs * inputs.columns["level"]
    return inputs.entropy * inputs.columns["place"] + inputs.log_probs * weights, {}
"""


def test_the_gradient_of_a_loss_that_reads_entropy_the_reference_and_columns(tmp_path, tiny_model):
    (tmp_path / "plugin.py").write_text(DECLARING)
    load_plugins([f"{tmp_path}/plugin.py"], {})
    batch = naive.random_batch()
    levels = np.arange(len(batch))
    reference = -np.random.default_rng(0).random(len(batch.mask), np.float32)
    batch = batch.with_columns(
        advantages=0 * reference, ref_log_probs=reference, extras={"level": levels.astype(str)}
    )
    options = [f"{ACTOR}.policy_loss.loss_mode=declaring", f"{ACTOR}.ppo_max_token_len_per_gpu=40"]
    with local_workers(tiny_model(), *options, worker_class=RecordingWorker) as workers:
        workers.update_actor(with_declared_columns(batch, ["place", "level"]), lr=0)
        [found] = workers.group.gradients("actor")[0]
    model = stock_model(tiny_model())
    log_probs, entropy = naive.log_probs_and_entropy(model, batch)
    losses = entropy * naive.padded(batch, batch.token_ids) / 100
    losses = losses + log_probs * naive.padded(batch, reference) * torch.tensor(levels)[:, None]
    expected = naive.gradients(model, naive.average(losses, naive.padded(batch, batch.mask)))
    assert naive.relative_error(found, expected) < 1e-4
    with pytest.raises(StopError, match=r"needs the column levle.*Did you mean level"):
        with_declared_columns(batch, ["levle"])


@pytest.mark.parametrize(
    ("file", "name"), [("curriculum.py", "Unsolved"), ("verls.py", "Reversed")]
)
def test_a_sampler_goes_on_from_its_checkpoint(task, tmp_path, file, name):
    task += [
        f"data.sampler={{class_path:{tmp_path}/{file},class_name:{name}}}",
        "trainer.total_training_steps=5",
        f"trainer={{plugins:[{tmp_path}/record.py],callbacks:[record],save_freq:-1}}",
    ]
    train(*task)
    train(
        *task, f"trainer={{resume_mode:resume_path,resume_from_path:{tmp_path}/run/global_step_3}}"
    )
    steps = read_lines(tmp_path / "record.py.log")
    assert len(steps) == 7 and steps[5:] == steps[3:5] and steps[3] != steps[0]


@pytest.mark.slow
def test_a_sampler_hears_of_filtered_groups_in_an_asynchronous_run(task, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING_SAMPLER)
    task += [
        f"data.sampler={{class_path:{tmp_path}/counting.py,class_name:Counting}}",
        f"{ROLLOUT}.n=2",
    ]
    train(
        *task,
        "trainer.v1.trainer_mode=colocate_async",
        "algorithm.filter_groups={enable:true,metric:score}",
    )
    evicted = sum(series(read_metrics(tmp_path), "training/filter_groups/evicted_samples"))
    assert evicted and len((tmp_path / "counting.py.log").read_text().split()) == 6 + evicted


def test_a_callback_adds_a_metric_and_stops_the_run(task, tmp_path):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str): return 0.95 + len(solution_str) / 1000"
    )
    train(
        *task,
        f"trainer={{plugins:[{tmp_path}/watch.py],callbacks:[watch]}}",
        f"trainer.rollout_data_dir={tmp_path}/dumps",
    )
    metrics, dumped = read_metrics(tmp_path), read_lines(tmp_path / "dumps/1.jsonl")
    assert list(metrics) == [1] and (tmp_path / "run/global_step_1/actor/huggingface").is_dir()
    assert metrics[1]["mine/distinct"] == len({one["output"] for one in dumped}) / 12
    assert {one["data_source"] for one in dumped} == {"letters"}
