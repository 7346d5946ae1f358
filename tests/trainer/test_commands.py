"""The commands that start no worker."""

import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
import yaml
from huggingface_hub import constants

from config.errors import UserError
from reward.scorers import default_compute_score
from tests.support.launches import (
    ACTOR,
    MODEL,
    REQUIRED,
    ROLLOUT,
    job_of,
    run_command,
    verl_row,
    write_parquet,
)
from trainer import doctor, main_ppo, prepare
from trainer.data import generated


def test_the_config_check_lists_every_problem_and_imports_no_torch():
    arguments = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "trainer.doctor",
        "--only",
        "config",
        *REQUIRED,
    ]
    good = subprocess.run(
        [*arguments, "trainer.balance_batch=true"], capture_output=True, text=True
    )
    assert good.returncode == 0
    assert "trainer.balance_batch cannot matter, since" in good.stdout
    imported = {line.rpartition("|")[2].strip() for line in good.stderr.splitlines()}
    assert imported & {"hydra", "torch", "ray", "transformers"} == {"hydra"}
    bad = run_command(
        "doctor", "--only", "config", "data.sed=1", "algorithm.adv_estimator=grpoo", *REQUIRED
    )
    assert bad.returncode == 2
    assert [line.split()[0] for line in bad.stderr.splitlines()] == ["error:"] * 2


def test_text_prints_in_an_ascii_locale():
    done = run_command("doctor", env={"PYTHONIOENCODING": "ascii", "GLOO_SOCKET_IFNAME": "caf\xe9"})
    assert (done.returncode, r"GLOO_SOCKET_IFNAME=caf\xe9" in done.stdout) == (0, True)


def test_the_data_check_shows_counts_lengths_and_the_first_prompt(tmp_path, tiny_model, capsys):
    file = write_parquet(
        tmp_path / "a.parquet",
        [verl_row("\x1b[2J" + "x" * n, data_source="math") for n in (1, 5, 99)],
    )
    limits = ["data.max_prompt_length=20", "data.filter_overlong_prompts=true"]
    doctor.main(
        ["--only", "data", f"data.train_files={file}", f"{MODEL}.path={tiny_model()}", *limits]
    )
    shown = capsys.readouterr().out
    for part in (
        "3 rows read, 1 dropped",
        f"{file}, row 3",
        "50% within 15",
        "| <s>u:\\x1b[2Jx\n  | a:",
    ):
        assert part in shown


def test_cfg_job_prints_a_config_that_loads_again_and_help_lists_the_keys(tmp_path, capsys):
    main_ppo.main(
        [
            *REQUIRED,
            "--cfg",
            "job",
            "data.max_response_length=${data.max_prompt_length}",
            "data.max_prompt_length=7",
        ]
    )
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["data"]["max_response_length"] == 7
    (tmp_path / "saved.yaml").write_text(printed)
    assert (
        job_of("--config-path", tmp_path, "--config-name", "saved").data
        == job_of(*REQUIRED, "data.max_prompt_length=7", "data.max_response_length=7").data
    )
    with pytest.raises(SystemExit, match="0"):
        main_ppo.main(["--help"])
    assert f"{ACTOR}.optim.lr=1e-06" in capsys.readouterr().out


def test_a_users_yaml_made_for_verl_goes_on_top_of_ours(tmp_path, monkeypatch):
    monkeypatch.setenv("SAMPLES", "6")
    (tmp_path / "mine.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config']}\n"
        "defaults: [ppo_trainer, _self_]\n"
        "vars: {length: 99}\n"
        "data: {max_prompt_length: '${vars.length}', train_batch_size: 3}\n"
        "actor_rollout_ref: {rollout: {n: '${oc.env:SAMPLES}'}}\n"
    )
    config = job_of(
        f"--config-path={tmp_path}", "--config-name=mine", *REQUIRED, "data.train_batch_size=5"
    )
    assert config.data.max_prompt_length == 99
    assert config.data.train_batch_size == 5
    assert config.rollout.n == 6


def test_a_multirun_gives_each_job_a_folder(monkeypatch):
    monkeypatch.setattr("trainer.run.launch.launch", (jobs := []).append)
    main_ppo.main(["-m", *REQUIRED, f"{ROLLOUT}.n=2,4", "trainer.seed=range(2)"])
    assert [(job.rollout.n, job.trainer.seed) for job in jobs] == [(2, 0), (2, 1), (4, 0), (4, 1)]
    assert len({job.trainer.default_local_dir for job in jobs}) == 4


@pytest.mark.parametrize(
    ("name", "file", "item", "response"),
    [
        ("gsm8k", "train.jsonl", {"question": "Q", "answer": "So.\n#### 1,234"}, "#### 1234"),
        (
            "math",
            "data/train-0.parquet",
            {"problem": "Q", "solution": r"So $\boxed{\frac{1}{2}}$."},
            r"\boxed{0.5}",
        ),
        ("deepscaler", "deepscaler.json", {"problem": "Q", "answer": "7"}, r"</think>\boxed{7}"),
        (
            "geo3k",
            "train.parquet",
            {"problem": "<image>Q", "answer": "7", "images": [{"bytes": b"x"}]},
            r"<think></think>\boxed{7}",
        ),
    ],
)
def test_prepare_builds_rows_that_their_scorer_serves(tmp_path, name, file, item, response):
    (tmp_path / "data").mkdir()
    if file.endswith("parquet"):
        write_parquet(tmp_path / file, [item])
    else:
        (tmp_path / file).write_text(json.dumps(item), encoding="utf-8-sig")
    prepare.main([name, "--source", str(tmp_path), "--out", str(tmp_path / "out")])
    [row] = pq.read_table(tmp_path / "out" / "train.parquet").to_pylist()
    assert (
        default_compute_score(row["data_source"], response, row["reward_model"]["ground_truth"])
        == 1
    )
    assert row.get("images") == item.get("images")
    with pytest.raises(UserError, match="--source must name"):
        prepare.main([name, "--source", str(tmp_path / "absent"), "--out", str(tmp_path)])


@pytest.mark.parametrize(
    ("name", "answer", "response"),
    [
        ("sciknoweval", "C", "<answer>C</answer>"),
        (
            "tooluse",
            json.dumps([{"Action": "f", "Action_Input": '{"x": 1}'}]),
            'Action: f\nAction Input: {"x": 1}',
        ),
    ],
)
def test_prepare_reads_sdpos_files(tmp_path, name, answer, response):
    items = [
        {"prompt": "Q", "answer": answer, "dataset": name, "idx": 0, "system": system}
        for system in ("S", None)
    ]
    for split in ("train", "test"):
        (tmp_path / f"{split}.json").write_text("\n".join(map(json.dumps, items)))
    prepare.main([name, "--source", str(tmp_path), "--out", str(tmp_path / "out")])
    rows = pq.read_table(tmp_path / "out" / "test.parquet").to_pylist()
    found = [[message["content"] for message in row["prompt"]] for row in rows]
    assert found == [["S", "Q"], ["Q"]]
    truth = rows[0]["reward_model"]["ground_truth"]
    assert default_compute_score(rows[0]["data_source"], response, truth)["acc"]
    with pytest.raises(UserError, match=r"not on the hub.*--source"):
        prepare.main([name, "--out", str(tmp_path)])


@pytest.mark.slow
def test_prepare_reads_the_hubs_layout(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "datasets--openai--gsm8k"
    (folder := repository / "snapshots" / ("0" * 40) / "main").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    for split, count in (("train", 3), ("test", 2)):
        write_parquet(
            folder / f"{split}-00000-of-00001.parquet",
            [{"question": "Q", "answer": "#### 1"}] * count,
        )
    offline = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    printed = run_command("prepare", "gsm8k", "--out", tmp_path, env=offline).stdout
    assert printed.split()[1::3] == ["3", "2"]
    monkeypatch.setattr(constants, "HF_HUB_CACHE", offline["HF_HUB_CACHE"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"The hub did not supply .*--source"):
        prepare.main(["math", "--out", str(tmp_path)])


def test_every_countdown_task_is_solvable_and_new(monkeypatch):
    monkeypatch.setattr(generated, "COUNTDOWN_ROWS", {"train": 500, "test": 50})
    rows = [row for rows in generated.countdown().values() for row in rows]
    truths = [row["reward_model"]["ground_truth"] for row in rows]
    assert len({(truth["target"], *sorted(truth["numbers"])) for truth in truths}) == 550
    for row, truth in zip(rows, truths, strict=True):
        assert (
            default_compute_score(
                "countdown", f"<answer>{row['extra_info']['solution']}</answer>", truth
            )
            == 1
        )
