"""`doctor --rehearse`: a launch line on a tiny model, with the launch's own engine and devices."""

from pathlib import Path

import pytest
import transformers as tf

from config.errors import RunError
from rollout.models.tiny_model import write_tiny_model
from single_controller.base import Dispatch, register
from tests.config.compat.test_launch_lines import LAUNCHES
from tests.support.launches import (
    ACTOR,
    RAY,
    ROLLOUT,
    ROOT,
    config_with,
    job_of,
    letter_task,
    needs_vllm,
    run_command,
    verl_row,
    write_parquet,
)
from tests.support.models import byte_tokenizer
from tests.support.simulated_cuda import simulated_cuda
from trainer import doctor
from trainer.rehearsal.hardware import RehearsalHardware, choose_hardware
from trainer.rehearsal.run import rehearsal
from workers.colocated import ColocatedWorker
from workers.runtime.device import has_native_bf16

QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def table_of(printed):
    """By stage, the result and the detail. The table must be the last thing that is printed."""
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in printed.rpartition("\n\n")[2].splitlines()
    ]
    assert rows[0] == ["Stage", "Result", "Seconds", "Detail"]
    return {stage: (result, detail) for stage, result, _, detail in rows[2:]}


def failed_rehearsal(tmp_path, tiny_model, worker_class):
    lines = []
    with pytest.raises(RunError) as error:
        lines.extend(rehearsal(job_of(*letter_task(tmp_path, tiny_model())), worker_class))
    return table_of("\n".join(lines)), str(error.value)


def test_on_a_gpu_it_uses_the_gpu_and_proves_sleep(tmp_path, tiny_model, capsys):
    with simulated_cuda():
        doctor.main(
            [
                "--rehearse",
                *letter_task(tmp_path, tiny_model()),
                "trainer.device=cuda",
                f"{ROLLOUT}.n=2",
            ]
        )
    table = table_of(printed := capsys.readouterr().out)
    assert {stage for stage, (result, _) in table.items() if result == "pass"} == {
        "devices",
        "engine start",
        "engine sleep",
        "models",
        "weight sync",
        "generation",
        "update",
        "save",
        "resume",
    }
    assert "1 simulated" in table["devices"][1]
    assert "went through training, validation, save, resume" in printed
    assert not (tmp_path / "run").exists()


def test_stale_weights_in_the_engine_fail_it(tmp_path, tiny_model):
    class Forgetful(ColocatedWorker):
        @register(Dispatch.ONE_TO_ALL)
        def start_engine(self, settings):
            super().start_engine(settings)
            engine, first = self.generation.engine, {}
            load = engine.load
            engine.load = lambda weights, version: load(
                [(n, first.setdefault(n, w.clone())) for n, w in weights], version
            )

    table, error = failed_rehearsal(tmp_path, tiny_model, Forgetful)
    assert table["weight sync"][0] == "fail"
    assert "does not sample from the trainer's weights" in error


def test_a_failure_ends_in_the_table_and_keeps_the_logs(tmp_path, tiny_model):
    class Broken(ColocatedWorker):
        @register(Dispatch.DP_COMPUTE)
        def forward_backward(self, *_):
            raise KeyError("a | b")

    lines = []
    with pytest.raises(
        RunError, match=r"(?s)failed at update.*in forward_backward.*logs are kept in (\S+)"
    ) as error:
        lines.extend(rehearsal(job_of(*letter_task(tmp_path, tiny_model())), Broken))
    results = [line.split("|")[2].strip() for line in lines[-4:]]
    assert results == ["pass", "fail", "not run", "not run"]
    kept = Path(str(error.value).rpartition(" ")[2])
    assert (kept / "run" / "logs" / "rank_0.log").exists()
    assert not list(kept.glob("**/*.safetensors"))


@pytest.mark.parametrize(
    ("overrides", "free_gpus", "expected"),
    [
        (
            ["trainer={nnodes:4,n_gpus_per_node:8}"],
            [0, 8, 8, 8, 8, 8],
            RehearsalHardware("cuda", 4, 8, "vllm", True),
        ),
        (
            ["trainer={nnodes:4,n_gpus_per_node:8}"],
            [4, 8],
            RehearsalHardware("cuda", 2, 4, "vllm", True),
        ),
        (["trainer.n_gpus_per_node=2"], [8], RehearsalHardware("cuda", 1, 2, "vllm", True)),
        (["trainer={device:cpu,nnodes:2}"], [8, 8], RehearsalHardware("cpu", 2, 1, "vllm", True)),
        (
            ["trainer.device=cpu", f"{ROLLOUT}.tensor_model_parallel_size=8"],
            [0],
            RehearsalHardware("cpu", 1, 4, "vllm", True),
        ),
    ],
)
def test_it_takes_the_launchs_devices_as_far_as_they_are_free(
    monkeypatch, overrides, free_gpus, expected
):
    monkeypatch.setattr("trainer.rehearsal.hardware.usable_cores", lambda: 2)
    config = config_with(f"{ROLLOUT}.name=vllm", *overrides)
    assert choose_hardware(config, free_gpus, is_cluster=True) == expected


@pytest.mark.slow
@needs_vllm
def test_without_gpus_it_keeps_vllm_and_tensor_parallelism(
    ray_cluster, tmp_path, tiny_model, capsys
):
    options = [
        RAY,
        "trainer={device:cuda,n_gpus_per_node:8}",
        f"{ROLLOUT}={{name:vllm,tensor_model_parallel_size:2}}",
    ]
    doctor.main(["--rehearse", *letter_task(tmp_path, tiny_model("qwen2")), *options])
    table = table_of(printed := capsys.readouterr().out)
    assert table["engine start"] == ("pass", "vLLM, tensor parallel 2")
    assert "GPUs, since none was free" in printed
    assert table["weight sync"][0] == "pass"
    gaps = [float(gap) for gap in table["weight sync"][1].partition(" by ")[2].split(",")]
    # A CPU that stands in for GPUs computes in its own best precision.
    assert len(gaps) == 3 and max(gaps) < (5e-3 if has_native_bf16("cpu") else 1e-4)


@pytest.mark.slow
def test_it_takes_the_gpus_that_ray_has(tmp_path, tiny_model):
    hook = "{worker_process_setup_hook:tests.support.simulated_cuda.install_for_good}"
    options = [
        RAY,
        "trainer={device:cuda,n_gpus_per_node:8}",
        f"{ACTOR}.ulysses_sequence_parallel_size=4",
        f"+ray_kwargs.ray_init={{num_gpus:2,runtime_env:{hook}}}",
    ]
    done = run_command(
        "doctor",
        "--rehearse",
        *letter_task(tmp_path, tiny_model()),
        *options,
        env={"PYTHONPATH": str(ROOT)},
    )
    assert done.returncode == 0, done.stderr
    assert "1 node(s) x 2 simulated" in table_of(done.stdout)["devices"][1]
    assert "more than 2 GPU(s) of a node" in done.stdout


def test_the_tiny_model_is_of_the_published_class_and_small(tmp_path):
    text = {"hidden_size": 4096, "head_dim": 256, "vocab_size": 248320}
    tf.Qwen3_5Config(
        text_config=text, architectures=["Qwen3_5ForConditionalGeneration"]
    ).save_pretrained(tmp_path / "real")
    size = write_tiny_model(
        tmp_path / "real", config_with().model, tmp_path / "tiny", tf.AutoModelForCausalLM, ranks=4
    )
    tiny = tf.AutoConfig.from_pretrained(tmp_path / "tiny")
    assert tiny.architectures == ["Qwen3_5ForConditionalGeneration"]
    assert tiny.text_config.num_attention_heads == 4
    assert size < 8e7


@pytest.mark.slow
@pytest.mark.skipif(not LAUNCHES, reason="the collected launch lines are not here")
@pytest.mark.parametrize(
    ("line", "source", "truth"),
    [(0, "countdown", {"target": 3, "numbers": [1, 2]}), (1, "openai/gsm8k", "3")],
)
def test_a_clusters_launch_line_is_rehearsed_from_the_config_alone(
    ray_cluster, tmp_path, monkeypatch, capsys, messages, line, source, truth
):
    monkeypatch.chdir(tmp_path)
    overrides = LAUNCHES[line]["overrides"]
    model = tmp_path / job_of(*overrides).model.path
    tf.Qwen2Config(**QWEN_7B, vocab_size=1024).save_pretrained(model)
    byte_tokenizer().save_pretrained(model)
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        write_parquet(
            tmp_path / "data" / f"{split}.parquet",
            [verl_row(f"Sum {n}", truth, source) for n in range(9)],
        )
    before = set(tmp_path.rglob("*"))
    doctor.main(["--rehearse", *overrides])
    printed = capsys.readouterr().out
    assert "went through training, validation, save, resume. 0 episode(s) failed" in printed
    for part in ("data.max_response_length ", " -> 8", "Not checked: the real weights"):
        assert part in printed
    assert any(line.startswith("Resuming after step 2") for line in messages.messages)
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "kind",
    [
        tf.Qwen3MoeConfig,
        tf.LlamaConfig,
        tf.Gemma2Config,
        tf.GPT2Config,
        tf.Qwen3_5TextConfig,
        tf.MixtralConfig,
    ],
)
def test_full_size_architectures_shrink_to_models_that_run(tmp_path, kind):
    kind(vocab_size=512).save_pretrained(tmp_path / "real")
    size = write_tiny_model(
        tmp_path / "real", config_with().model, tmp_path / "tiny", tf.AutoModelForCausalLM
    )
    assert size < 1e7
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "tiny")
    assert model(**model.dummy_inputs).logits.isfinite().all()
    tiny, real = (getattr(config, "layer_types", None) or () for config in (model.config, kind()))
    assert set(tiny) == set(real)
