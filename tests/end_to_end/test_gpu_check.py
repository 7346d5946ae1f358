"""`benchmarks.gpu_check`, as far as it runs without a GPU."""

import json
import subprocess
import sys

import pytest

from benchmarks import gpu_check
from benchmarks.gpu.learning import RECIPES
from tests.support.launches import ROOT, config_with
from tests.support.simulated_cuda import simulated_cuda
from workers.attention import flash
from workers.runtime.device import has_native_bf16

ABSENT = ["ray", "vllm", "flash_attn", "optimi", "wandb", "math_verify", "tensorboard"]
# Of the recipes, only those with LoRA need peft.
ONE_RECIPE = """
from benchmarks.gpu.learning import RECIPES
del RECIPES["grpo"], RECIPES["ppo with offload"], RECIPES["qlora with offload"], RECIPES["fp16"]
"""


def run_without(packages, *arguments, set_up=""):
    program = f"""
import runpy, sys
sys.modules.update(dict.fromkeys({packages}))
{set_up}
runpy.run_module("benchmarks.gpu_check", run_name="__main__")
"""
    line = [sys.executable, "-c", program, *arguments]
    return subprocess.run(line, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_it_passes_on_a_cpu_without_ray_and_vllm(tmp_path, is_whole):
    options = ["--shapes=tiny", f"--out={tmp_path}/out.json"]
    if is_whole:
        done = run_without(ABSENT, *options)
    else:
        done = run_without(ABSENT, *options, "--skip=compiled", set_up=ONE_RECIPE)
    assert done.returncode == 0, done.stdout + done.stderr
    record = json.loads((tmp_path / "out.json").read_text())
    checks = record["checks"]
    assert (record["device"], record["targets"], len(checks)) == ("CPU", [], 14 if is_whole else 8)
    for recipe in RECIPES if is_whole else ["lora"]:
        assert checks[f"learning, {recipe}"]["last_reward"] > 0.5
    assert checks["tiny, gradient"]["error"] < (0.02 if has_native_bf16("cpu") else 1e-4)
    assert 1e-4 < checks["tiny, gradient in fp16"]["error"] < 0.005
    assert checks["a KV cache kept under new weights"]["log_prob_gap"] < 1e-4
    assert checks["a layer of experts"]["error"] < 1e-4
    assert checks["tiny, stock eager"]["tokens_per_second"] > 0


def test_its_recipes_are_valid():
    for overrides in RECIPES.values():
        config_with(*overrides)


def test_it_names_the_packages_that_it_lacks():
    done = run_without(["hydra"])
    assert done.returncode == 1
    assert done.stderr.splitlines()[0] == "Install what is missing: pip install hydra-core"


@pytest.mark.slow
def test_its_lines_for_a_gpu_run_and_a_slower_kernel_is_a_failure(tmp_path, monkeypatch):
    def checks(*skipped):
        skipped = ["--skip", "learning", "attention", "experts", *skipped]
        gpu_check.main(["--shapes=tiny", "--prompts=1", f"--out={tmp_path}/out.json", *skipped])
        return json.loads((tmp_path / "out.json").read_text())["checks"]

    with simulated_cuda():
        update = checks("compiled", "gradient")["tiny, Tandem eager"]
        assert update["kernel"] == "varlen"
        assert update["planned_gib"] > update["peak_allocated_gib"] > 0
        monkeypatch.setattr(flash, "varlen_attn", None)
        with pytest.raises(SystemExit, match=r"Failed: tiny, gradient; .*; tiny, Tandem eager"):
            checks("compiled", "stock")
    assert "attention fell back to SDPA" in (tmp_path / "out.json").read_text()
