"""The recipes: their launch lines, the GPU ones on a tiny model, and the CPU ones as they are."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.judge import judge_server
from tests.support.launches import (
    ACTOR,
    LETTER_REWARD,
    MODEL,
    ROLLOUT,
    ROOT,
    job_of,
    read_lines,
    read_metrics,
    run_command,
    series,
    verl_row,
    write_parquet,
)
from tests.support.models import write_chat_model, write_classifier
from tests.support.vision import noise, saved
from tests.zoo.checkpoints import write_checkpoint
from trainer import prepare
from trainer.checks.settings import setting_notes
from trainer.data import generated

EXAMPLES = ROOT / "examples"
RECIPES = sorted(
    str(file.relative_to(EXAMPLES)) for file in EXAMPLES.glob("*/*.sh") if file.parent.name != "ray"
)
RECORDER = """#!/bin/bash
if [[ $1 == -c ]]; then echo cpu; else printf '%s\\0' "$@" > "$0.$2"; fi
"""


def run_recipe(name, folder, *overrides, **variables):
    environment = os.environ | {
        "PYTHON": sys.executable,
        "JUDGE_URL": "http://judge.invalid",
        "JUDGE_MODEL": "m",
    }
    subprocess.run(
        [EXAMPLES / name, *overrides],
        cwd=folder,
        env=environment | variables,
        check=True,
        timeout=1100,
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_described_passes_overrides_on_and_sets_nothing_in_vain(tmp_path, name):
    text = (EXAMPLES / name).read_text()
    assert "# Hardware: " in text and "# Data: " in text
    assert "a CPU" in text or re.search(r"# Published(, not reproduced here)?: ", text)
    assert f"({name})" in (EXAMPLES / "README.md").read_text()

    (python := tmp_path / "python").write_text(RECORDER)
    python.chmod(0o755)
    run_recipe(
        name,
        tmp_path,
        "trainer.default_local_dir='my run'",
        PYTHON=str(python),
        TANDEM_ENTRY="doctor",
    )
    config = job_of(*(tmp_path / "python.trainer.doctor").read_text().split("\0")[2:-1])
    assert (config.trainer.default_local_dir, list(setting_notes(config))) == ("my run", [])


def make_data(folder):
    """Made-up rows in each data set's published layout."""
    sums = [(f"{a} + 2?", str(a + 2)) for a in range(8)]
    rows = {
        "gsm8k": [
            {"question": question, "answer": f"So.\n#### {answer}"} for question, answer in sums
        ],
        "deepscaler": [{"problem": question, "answer": answer} for question, answer in sums],
        "tooluse": [
            {"prompt": question, "answer": '[{"Action": "f", "Action_Input": "{}"}]'}
            for question, _ in sums
        ],
        "geo3k": [
            {"problem": "<image>?", "answer": "7", "images": [saved(noise(60, 40, n))]}
            for n in range(8)
        ],
    }
    for name, own in rows.items():
        (source := folder / "source" / name).mkdir(parents=True)
        for split in ("train", "test"):
            write_parquet(source / f"{split}.parquet", own)
        prepare.main([name, "--source", str(source), "--out", str(folder / "data" / name)])
    prepare.main(["countdown", "--out", str(folder / "data" / "countdown")])
    (folder / "data/dapo/data").mkdir(parents=True)
    for name in ("dapo-math-17k", "aime-2024"):
        write_parquet(
            folder / f"data/dapo/data/{name}.parquet",
            [verl_row(*pair, "math_dapo") for pair in sums],
        )


SHRUNK = [
    "trainer={launcher:local,device:cpu,nnodes:1,n_gpus_per_node:1,total_training_steps:1}",
    "data.train_batch_size=4",
]
SHRUNK_RL = [
    *SHRUNK,
    "data={max_prompt_length:500,max_response_length:8,val_max_samples:2}",
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ROLLOUT}.name=hf",
]
SHRUNK_DAPO = [
    f"{ACTOR}.ulysses_sequence_parallel_size=1",
    f"{ROLLOUT}.tensor_model_parallel_size=1",
    "data.gen_batch_size=4",
    "reward.reward_kwargs.overlong_buffer_cfg.len=2",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "chain",
    [
        *(
            f"gsm8k/{name}.sh"
            for name in ("ppo", "grpo", "lora", "one_24gb_card", "tools", "reward_model")
        ),
        "gsm8k/qwen3_5.sh",
        "dapo/qwen3_30b_a3b.sh",
        "countdown/ppo.sh",
        "dapo/run.sh",
        "sdpo/tooluse.sh",
        "geometry3k/run.sh",
        "gsm8k/sft.sh gsm8k/ppo_after_sft.sh",
        "deepscaler/8k.sh deepscaler/16k.sh deepscaler/24k.sh",
    ],
)
def test_a_gpu_recipe_trains_a_tiny_model_on_the_cpu(tmp_path, tiny_model, monkeypatch, chain):
    monkeypatch.setattr(generated, "COUNTDOWN_ROWS", {"train": 8, "test": 2})
    make_data(tmp_path)
    (tmp_path / "letters.py").write_text(LETTER_REWARD)
    model = (
        tiny_model("qwen2_5_vl") if "geometry" in chain else write_chat_model(tmp_path / "model")
    )
    if "qwen3_5" in chain:
        model = write_checkpoint("qwen3_5", tmp_path / "source")
    if "a3b" in chain:
        model = write_checkpoint("qwen3_moe", tmp_path / "source")
    own = {
        "dapo/qwen3_30b_a3b.sh": [f"{ACTOR}.fsdp_config.expert_parallel_size=1", SHRUNK_DAPO[1]],
        "gsm8k/reward_model.sh": [
            f"reward.reward_model.model_path={write_classifier(tmp_path / 'classifier')}"
        ],
        "dapo/run.sh": [*SHRUNK_DAPO, "custom_reward_function.path=letters.py"],
        "gsm8k/sft.sh": ["data.max_length=500"],
        "geometry3k/run.sh": ["data={min_pixels:3136,max_pixels:12544}"],
    }
    for stage, name in enumerate(chain.split()):
        shrunk = SHRUNK if name.endswith("/sft.sh") else SHRUNK_RL
        run_recipe(
            name, tmp_path, *shrunk, *own.get(name, ()), *[f"{MODEL}.path={model}"] * (not stage)
        )
    records = sorted(tmp_path.glob("**/run.json"), key=os.path.getmtime)
    models = list(tmp_path.glob("**/global_step_1/actor/huggingface/config.json"))
    assert len(models) == len(records) == stage + 1
    starts = [
        json.loads(file.read_text())["config"]["actor_rollout_ref"]["model"]["path"]
        for file in records
    ]
    earlier_runs = [file.parent for file in records[:-1]]
    assert [tmp_path / start for start in starts] == [model, *earlier_runs]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "steps", "metric", "gain"),
    [
        ("demo/run.sh", 15, "val-core/arithmetic/acc/mean@1", 0.3),
        ("demo/ppo.sh", 10, "val-core/arithmetic/acc/mean@1", 0.15),
        ("demo/lora.sh", 10, "val-core/arithmetic/acc/mean@1", 0.2),
        ("demo/dapo.sh", 4, "val-core/arithmetic/acc/mean@1", 0.2),
        ("demo/reward_model.sh", 6, "critic/score/mean", 0.3),
    ],
)
def test_a_cpu_recipe_teaches_the_real_model(tmp_path, name, steps, metric, gain):
    """The model is downloaded if it is not cached."""
    run_recipe(
        name,
        tmp_path,
        f"trainer={{total_training_steps:{steps},test_freq:99,default_local_dir:run}}",
    )
    first, *_, last = series(read_metrics(tmp_path), metric)
    assert last > first + gain
    assert run_command("report", tmp_path / "run").returncode == 0


def last_number_is_the_reference(asked):
    numbers = re.findall(r"-?\d+", asked.case["response"])
    return asked.filled(int(numbers[-1:] == [asked.case["reference"]]))


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("name", "own_metric"),
    [
        ("demo/rejection_sampling.sh", "rejection_sampling/kept_so_far"),
        ("sdpo/run.sh", "self_distillation/feedback_used_fraction"),
        ("judge/run.sh", "judge/calls"),
        ("calculator/run.sh", "tool_call_counts/mean"),
        ("pictures/run.sh", "critic/score/max"),
    ],
)
def test_a_cpu_recipe_updates_the_real_model(tmp_path, name, own_metric):
    with judge_server(judge=last_number_is_the_reference) as judge:
        run_recipe(
            name,
            tmp_path,
            "trainer={launcher:local,total_training_steps:2,default_local_dir:run}",
            "data.val_max_samples=4",
            JUDGE_URL=judge.url,
            JUDGE_MODEL="",
        )
    metrics = read_metrics(tmp_path)
    assert max(series(metrics, own_metric)) > 0
    assert max(series(metrics, "actor/grad_norm")) > 0


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_an_agent_that_imports_only_openai_teaches_the_real_model(tmp_path, mode):
    run_recipe(
        "agent/run.sh", tmp_path, f"trainer={{default_local_dir:run,v1:{{trainer_mode:{mode}}}}}"
    )
    first, *_, last = series(read_metrics(tmp_path), "val-core/products/acc/mean@1")
    assert last > first + 0.3


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_pipeline_hands_each_stages_run_folder_to_the_next(tmp_path):
    run_recipe("pipeline/run.sh", tmp_path, "data.val_max_samples=100")
    stages = {
        name: [
            line["data"] for line in read_lines(tmp_path / f"runs/pipeline-{name}/metrics.jsonl")
        ]
        for name in ("dpo", "rm", "ppo")
    }
    assert min(stages[name][-1]["val/accuracy"] for name in ("dpo", "rm")) > 0.8
    assert stages["ppo"][-1]["critic/score/mean"] > stages["ppo"][1]["critic/score/mean"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("mode", ["sync", "colocate_async"])
def test_three_environments_teach_the_real_model_at_once(tmp_path, mode):
    run_recipe(
        "mix/run.sh", tmp_path, f"trainer={{default_local_dir:run,v1:{{trainer_mode:{mode}}}}}"
    )
    metrics = read_metrics(tmp_path)
    for name in ("sums/acc", "products/acc", "words/reward"):
        first, last = series(metrics, f"val-core/{name}/mean@1")
        assert last > first + 0.05, name
    assert set(series(metrics, "source/sums/share")) == {0.5}
