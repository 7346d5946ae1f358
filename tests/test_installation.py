"""What is packaged, and how it is installed."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.launches import ROOT, read_metrics
from tests.support.libraries import compile_library
from trainer.cli import COMMANDS

PACKAGES = (
    "config",
    "reward",
    "rollout",
    "single_controller",
    "tandem",
    "tandem_internal",
    "trainer",
    "workers",
)
PINS = dict(re.findall(r"(?m)^([\w-]+)==(\S+)$", (ROOT / "constraints.txt").read_text()))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy, since building leaves files behind."""
    folder = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy = shutil.copytree(source, folder / "source")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, copy], check=True
    )
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages_and_its_licence(source, wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
        about = archive.read(
            next(name for name in archive.namelist() if name.endswith("/METADATA"))
        ).decode()
    assert names == {
        str(file.relative_to(source)) for name in PACKAGES for file in (source / name).rglob("*.*")
    }
    assert "License-Expression: Apache-2.0\n" in about and "License-File: LICENSE\n" in about


def test_the_command_offers_every_entry_point(capsys):
    modules = {
        file.relative_to(ROOT / "trainer").parts[0].removesuffix(".py")
        for file in (*ROOT.glob("trainer/*.py"), *ROOT.glob("trainer/*/__main__.py"))
        if '__name__ == "__main__"' in file.read_text()
    }
    assert modules == {module for module, _ in COMMANDS.values()}
    tandem = Path(sys.executable).with_name("tandem")
    listed = subprocess.check_output([tandem, "--help"], text=True)
    assert subprocess.check_output([tandem, "sft", "--help"], text=True).startswith("usage: ")
    for name, (module, _) in COMMANDS.items():
        assert f"\n  {name} " in listed
        with suppress(SystemExit):
            import_module(f"trainer.{module}").main(["--help"])
        assert capsys.readouterr().out.startswith("usage: ")


def test_the_pins_are_within_the_ranges_and_are_what_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(
        Requirement, [*project["dependencies"], *project["optional-dependencies"]["vllm"]]
    ):
        assert wanted.name not in PINS or PINS[wanted.name] in wanted.specifier
    for name in ("torch", "transformers", "ray", "peft", "hydra-core"):
        assert metadata.version(name).partition("+")[0] == PINS[name]
        assert f"{PINS[name]} " in (ROOT / "docs" / "install.md").read_text()


@pytest.mark.parametrize(
    ("driver", "part"),
    [
        (0, "--editable .\n"),
        (13010, "'.[vllm]'"),
        (12040, f"vllm-{PINS['vllm']}+cu129"),
        (11080, None),
    ],
)
def test_the_installer_picks_by_driver_and_runs_the_documented_lines(tmp_path, driver, part):
    compile_library(
        tmp_path / "libcuda.so.1",
        f"int cuDriverGetVersion(int *found) {{ *found = {driver}; return 0; }}",
    )
    line = [sys.executable, "-S", "-m", "scripts.install", "--dry-run"]  # Nothing is installed yet.
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(line, cwd=ROOT, env=environment, capture_output=True, text=True)
    if part is None:
        assert (done.returncode, "CUDA up to 11.8" in done.stderr) == (1, True)
        return
    assert part in done.stdout
    page = (ROOT / "docs" / "install.md").read_text().replace("\\\n  ", "")
    assert done.stdout.replace("--editable ", "").replace("aarch64", "x86_64") in page


@pytest.mark.slow
@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13", "3.14"])
def test_the_gpu_stack_resolves(python):
    resolver = [sys.executable, "-m", "uv", "pip", "compile", "--system-certs"]
    extras = ["--extra=vllm", "--extra=qlora", "--extra=serve"]
    project = ["pyproject.toml", *extras, "-c", "constraints.txt"]
    target = [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_28"]
    printed = subprocess.check_output([*resolver, *project, *target], cwd=ROOT, text=True)
    resolved = dict(re.findall(r"(?m)^([\w-]+)==(\S+)$", printed))
    assert PINS.items() <= resolved.items()
    assert resolved["cuda-toolkit"].startswith("13.")


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_fresh_environment_trains_the_demo_from_another_folder(source, wheel, tmp_path, origin):
    if origin == "git":
        repository = shutil.copytree(source, tmp_path / "clone")
        identity = ["-c", "user.name=a", "-c", "user.email=a"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "All"]):
            subprocess.run(
                ["git", *identity, *arguments], cwd=repository, check=True, capture_output=True
            )
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    (work := tmp_path / "work").mkdir()

    def run(*arguments):
        subprocess.run(arguments, cwd=work, env=environment, check=True)

    run(sys.executable, "-m", "venv", venv := tmp_path / "venv")
    run(
        venv / "bin/pip",
        "install",
        "-qc",
        ROOT / "constraints.txt",
        wheel if origin == "wheel" else f"git+file://{repository}",
    )
    run(tandem := venv / "bin/tandem", "prepare", "arithmetic", "--out", "data/arithmetic")
    options = [
        "trainer={device:cpu,total_training_steps:2,default_local_dir:run}",
        "data.val_max_samples=8",
    ]
    run(tandem, "ppo", "--config-name", "demo", *options)
    run(tandem, "report", "run")
    assert read_metrics(work)[2]["actor/grad_norm"] > 0
    assert "function chartFigure" in (work / "run" / "report.html").read_text()
    shutil.rmtree(venv)
