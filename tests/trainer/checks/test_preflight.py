"""The checks that need no device."""

import json
import re
import shutil
import socket
from types import SimpleNamespace

import pytest

from config.errors import UserError
from tests.support.launches import (
    ACTOR,
    MODEL,
    ROLLOUT,
    job_of,
    letter_task,
    run_command,
    verl_row,
    write_parquet,
)
from tests.support.mirror import open_mirror
from tests.support.models import write_adapter, write_chat_model, write_classifier
from trainer import doctor
from trainer.checks.inputs import load_inputs, start_reward_clients
from trainer.checks.preflight import preflight


def findings(*overrides):
    config = job_of(*overrides)
    with start_reward_clients(config) as pool:
        return [
            finding
            for finding in preflight(config, load_inputs(config), pool)
            if finding.status != "pass"
        ]


@pytest.mark.parametrize(
    ("mistakes", "expected"),
    [
        ([], {}),
        (
            [f"{MODEL}.path=./absent", "data.val_files=absent.json"],
            {"model": "there is no folder", "data": "no file"},
        ),
        (
            ["custom_reward_function.path=absent.py"],
            {"reward": "custom_reward_function.path: there is no file"},
        ),
        (
            ["custom_reward_function.path=null"],
            {"reward": "no built-in scorer serves the data_source 'letters'"},
        ),
        (
            ["data.max_response_length=600", "data.train_batch_size=24"],
            {"model": "context holds 512", "data": "only 23"},
        ),
        (
            [f"{ROLLOUT}.tensor_model_parallel_size=3", "trainer.launcher=ray"],
            {"engine": "no tensor parallelism", "model": "4 attention heads"},
        ),
        (["trainer.default_local_dir=/proc/run"], {"folder": "cannot write to /proc/run"}),
    ],
)
def test_mistakes_are_found_together(tmp_path, tiny_model, mistakes, expected):
    found = {
        finding.check: finding.text
        for finding in findings(*letter_task(tmp_path, tiny_model()), *mistakes)
    }
    assert found.keys() == expected.keys()
    assert all(part in found[check] for check, part in expected.items()), found


@pytest.mark.slow
def test_adapters_reward_models_and_teachers_that_do_not_suit(tmp_path, tiny_model):
    task, adapter = letter_task(tmp_path, tiny_model()), f"{MODEL}.lora_adapter_path"
    lora, scored = [f"{MODEL}.lora_rank=2"], ["reward_model.enable=true"]
    sibling = write_adapter(tmp_path / "sibling", tiny_model("qwen2"), target_modules=["q_proj"])
    cut = write_adapter(tmp_path / "cut", tiny_model()) / "adapter_model.safetensors"
    cut.write_bytes(b"\1" * 99)
    code = write_parquet(tmp_path / "code.parquet", [verl_row("Add", "assert 1", "apps")] * 7)
    mistakes = {
        "v_prj matches no linear layer.*Did you mean v_proj": [
            *lora,
            f"{MODEL}.target_modules=[q_proj,v_prj]",
        ],
        "lm_head matches no linear layer": [*lora, f"{MODEL}.target_modules=[lm_head]"],
        "is no regular expression": [*lora, f"{MODEL}.exclude_modules='*visual'"],
        "leave no layer": [*lora, f"{MODEL}.exclude_modules=.*"],
        "there is no .*adapter_config.json. Did you mean .*sibling": [f"{adapter}={tmp_path}"],
        "cut is damaged": [f"{adapter}={cut.parent}"],
        "trained on .*qwen2.* has other weights": [f"{adapter}={sibling}"],
        r"for another model: .*has the shape \[128, 4\], and this model needs \[64, 4\]": [
            f"{adapter}={sibling}",
            f"{MODEL}.override_config.head_dim=16",
        ],
        "for another model: it adapts model.layers.1": [
            f"{adapter}={sibling}",
            f"{MODEL}.override_config.num_hidden_layers=1",
        ],
        "it has use_dora": [
            f"{adapter}={write_adapter(tmp_path / 'dora', tiny_model(), use_dora=True)}"
        ],
        "writes text, and is no sequence classifier": [
            *scored,
            f"reward_model.model.path={tiny_model()}",
        ],
        "has 2 labels": [
            *scored,
            f"reward_model.model.path={write_classifier(tmp_path / 'two', num_labels=2)}",
        ],
        "numbers 2 of the student's tokens differently": [
            f"{MODEL}.path={write_chat_model(tmp_path / 'chat')}",
            f"{ACTOR}.policy_loss.loss_mode=sdpo",
            f"{ACTOR}.self_distillation.teacher_path={tiny_model()}",
        ],
        "'apps' cannot be scored.*reward.code_execution.enable=true": [
            *(
                "custom_reward_function.path=null",
                f"data.train_files={code}",
                "data.val_files=null",
            ),
        ],
    }
    for cause, overrides in mistakes.items():
        failures = [
            finding.text for finding in findings(*task, *overrides) if finding.status == "fail"
        ]
        assert len(failures) == 1 and re.search(cause, failures[0]), (cause, failures)


def test_the_reward_function_is_called_on_real_rows(tmp_path, tiny_model):
    task = letter_task(
        tmp_path, tiny_model(), "def compute_score(extra_info):\n    return extra_info['level']"
    )
    [finding] = findings(*task)
    assert finding.status == "fail"
    assert all(
        part in finding.text
        for part in ("train.parquet, row 1", "KeyError: 'level'", 'reward.py", line 2')
    )
    assert [finding.status for finding in findings(*task, "reward.failure_score=0")] == ["warn"]


@pytest.mark.parametrize(("free_mib", "statuses"), [(1, ["fail"]), (4, ["warn"]), (99, [])])
def test_free_disk_is_held_against_the_checkpoints(
    tmp_path, tiny_model, monkeypatch, free_mib, statuses
):
    """A checkpoint of this model takes 2.4 MiB."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_mib * 2**20))
    found = [finding.status for finding in findings(*letter_task(tmp_path, tiny_model()))]
    assert found == statuses


def test_a_template_whose_turns_end_in_a_token_that_stops_nothing(tmp_path, tiny_model):
    template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    [finding] = findings(
        *letter_task(tmp_path, tiny_model()), f"{MODEL}.custom_chat_template='{template}'"
    )
    assert "ends a turn with <s> (0), which stops no response" in finding.text


def test_the_report_on_the_installation_shows_no_secret(monkeypatch, capsys):
    for name in ("HF_TOKEN", "WANDB_API_KEY", "RAY_AUTH_TOKEN", "HF_ENDPOINT"):
        monkeypatch.setenv(name, "hunter2")
    doctor.main(["--json"])
    printed = capsys.readouterr().out
    assert "hunter2" not in printed
    assert "HF_TOKEN" in printed
    assert "torch 2." in printed
    with pytest.raises(UserError, match="3 check"):
        doctor.main(["--json", "data.sed=1"])
    assert {
        (row["check"], row["status"]) for row in json.loads(capsys.readouterr().out)["findings"]
    } == {("config", "fail")}


@pytest.mark.slow
def test_a_fetched_model_needs_no_hub_and_a_missing_one_fails_fast(tmp_path, tiny_model):
    def fetch(name, server):
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.getsockname()[1]}",
            "HF_HUB_OFFLINE": "0",
        }
        environment |= {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": "2",
        }
        return run_command("doctor", "--fetch", f"{MODEL}.path={name}", env=environment)

    with open_mirror() as mirror:
        mirror.repositories["org/tiny"] = tiny_model()
        fetched = fetch("org/tiny", mirror.socket)
    assert fetched.returncode == 0, fetched.stderr
    assert len(list(tmp_path.glob("*/snapshots/*/*.safetensors"))) == len(
        list(tiny_model().glob("*.safetensors"))
    )

    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.setblocking(False)
        assert fetch("org/tiny", mute).stdout == fetched.stdout
        with pytest.raises(BlockingIOError):
            mute.accept()
        missing = fetch("org/other", mute)
    assert (missing.returncode, "cannot be reached within the 2 s" in missing.stderr) == (2, True)


def test_sequence_parallelism_on_a_model_that_cannot_be_packed(tmp_path, tiny_model):
    options = ["trainer.launcher=ray", "actor_rollout_ref.actor.ulysses_sequence_parallel_size=2"]
    [finding] = findings(*letter_task(tmp_path, tiny_model("gemma2")), *options)
    assert finding.status == "fail"
    assert "cannot be packed, since it soft-caps" in finding.text


def test_a_function_that_looks_for_the_prompt_is_told_how_to_get_it(tmp_path, tiny_model):
    reward = (
        "def compute_score(solution_str, ground_truth):\n"
        "    return NEEDS in solution_str and ANSWER in solution_str"
    )
    reward = reward.replace("ANSWER", "f'<answer>{ground_truth}</answer>'")
    assert not findings(*letter_task(tmp_path, tiny_model(), reward.replace("NEEDS", "''")))
    task = letter_task(tmp_path, tiny_model(), reward.replace("NEEDS", "'Say 0'"))
    [finding] = findings(*task)
    assert finding.status == "fail" and "prepend_prompt=true" in finding.text
    assert not findings(*task, "custom_reward_function.prepend_prompt=true")


def test_a_function_that_the_reward_model_leaves_no_row_for_is_refused(tmp_path, tiny_model):
    task = [*letter_task(tmp_path, tiny_model()), "data.val_files=null"]
    write_parquet(tmp_path / "train.parquet", [{"prompt": f"Say {n}"} for n in range(7)])
    classifier = write_classifier(tmp_path / "classifier")
    task.append(f"reward.reward_model={{enable:true,model_path:{classifier}}}")
    is_named = [
        "would never be called" in one.text for one in findings(*task) if one.status == "fail"
    ]
    assert is_named == [True]
    added = (
        "custom_reward_function.path=null",
        f"reward.functions=[{tmp_path}/reward.py:compute_score]",
    )
    assert not [one for one in findings(*task, *added) if one.status == "fail"]
