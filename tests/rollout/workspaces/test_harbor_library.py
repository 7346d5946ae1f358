"""Harbor's own code reads the same tasks and reward files, in a network that has nothing."""

import json
import subprocess

import pytest

from config.schema import WorkspaceConfig
from rollout.chat.interface import AgentFailedError
from rollout.environments.workspaces.harbor import read_instruction, read_task
from rollout.environments.workspaces.reward_file import PRINT_REWARD, read_reward
from scripts.install_harnesses import HARBOR, HARNESSES, is_installed
from tests.support.launches import ROOT
from tests.support.workspaces import DOCKERFILE, skip_unless_it_runs, write_task

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not is_installed(HARBOR), reason="`make harnesses` installs Harbor"),
]
SETTINGS = """
from harbor.environments import definition
from harbor.models.task.task import Task

def read(folder):
    assert Task.is_valid_dir(folder)
    task = Task(folder)
    config, context = task.config, task.paths.environment_dir
    environment, image = config.environment, config.environment.docker_image
    workdir = definition.parse_dockerfile_workdir(context / "Dockerfile")
    is_named = definition.should_use_prebuilt_docker_image(
        context, docker_image=image, force_build=False
    )

    def phase(role, variables):
        policy = role.explicit_phase_policy() or environment.resolve_baseline()
        user = None if role.user is None else str(role.user)
        return [role.timeout_sec, policy.network_mode == "public", user, variables]

    return {
        "instruction": task.instruction,
        "workdir": definition.effective_exec_cwd(None, environment.workdir, workdir),
        "image": image if is_named else None,
        "copies": definition.should_upload_environment_dir(context, docker_image=image),
        "limits": [environment.cpus, environment.memory_mb, environment.build_timeout_sec],
        "agent": phase(config.agent, environment.env),
        "verifier": phase(config.verifier, environment.env | config.verifier.env),
    }
"""
REWARDS = """
import asyncio
from pathlib import Path
from unittest.mock import AsyncMock, Mock
from harbor.models.task.config import TaskOS
from harbor.models.task.task import Task
from harbor.models.trial.paths import TrialPaths
from harbor.verifier import verifier

def read(folder):
    # The container does nothing, since its reward files are in place.
    container = Mock(os=TaskOS.LINUX, upload_dir=AsyncMock())
    container.exec = AsyncMock(return_value=Mock(return_code=0))
    judge = verifier.Verifier(Task(folder), TrialPaths(Path(folder)), container)
    try:
        return asyncio.run(judge.verify()).rewards
    except (
        verifier.RewardFileNotFoundError,
        verifier.RewardFileEmptyError,
        verifier.VerifierOutputParseError,
        __import__("pydantic").ValidationError,
    ):
        return None
"""


def ask_harbor(source, folders, home):
    skip_unless_it_runs("unshare", "--net", "true")
    main = "import json, sys; print(json.dumps([read(folder) for folder in sys.argv[1:]]))"
    line = ["unshare", "--net", HARNESSES / HARBOR / "bin" / "python", "-c", source + main]
    variables = {"HARBOR_TELEMETRY": "0", "HOME": str(home), "PATH": "/usr/bin:/bin"}
    variables["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    return json.loads(subprocess.check_output([*line, *folders], env=variables, cwd=home))


def as_tandem_reads(folder):
    task = read_task(folder, WorkspaceConfig(), can_build=True)
    phases = {
        name: [phase.timeout_s, phase.has_network, phase.user, phase.variables]
        for name, phase in (("agent", task.agent), ("verifier", task.verifier))
    }
    return phases | {
        "instruction": read_instruction(folder),
        "workdir": task.workdir,
        "image": None if task.build_context else task.image,
        "copies": bool(task.copies),
        "limits": [task.cpus, task.memory_mb, task.setup.timeout_s],
    }


def test_harbor_accepts_our_tasks_and_reads_the_same_settings(tmp_path):
    full = """
        version = "1.0"
        [metadata]
        difficulty = "easy"
        [agent]
        timeout_sec = 12
        user = 1000
        network_mode = "public"
        [verifier]
        timeout_sec = 3.5
        user = "ann"
        env = {A = "${A:-b}", C = "verifier"}
        [environment]
        allow_internet = false
        build_timeout_sec = 9
        cpus = 1.5
        memory = "1.5g"
        storage = "10G"
        workdir = "/work"
        env = {C = "both"}
    """
    named = '[environment]\ndocker_image = "a/b:1"\n'
    variants = [
        {},
        {"toml": ""},
        {"toml": full},
        {"toml": '[environment]\nallow_internet = false\nnetwork_mode = "public"\nmemory_mb = 7'},
        {"toml": named},
        {"toml": named + 'workdir = "/app"', "dockerfile": None},
        {"dockerfile": DOCKERFILE + "# WORKDIR /a\nworkdir \\\n  sub\nRUN a \\\n  WORKDIR /b"},
        {"dockerfile": "FROM a AS b\nWORKDIR /first\nFROM c\nWORKDIR /second"},
        {"instruction_md": "<!-- CANARY -->\n # a canary \n\n \nText\n# canary\n"},
        {"instruction_md": "\nThe canary sings.\r\n"},
    ]
    folders = [write_task(tmp_path / str(n), **files) for n, files in enumerate(variants)]
    folders += sorted((ROOT / "examples/harbor/tasks").iterdir())
    assert list(map(as_tandem_reads, folders)) == ask_harbor(SETTINGS, folders, tmp_path)


def test_harbor_reads_the_same_rewards_and_the_same_errors(tmp_path):
    texts = ["1", " 0.25\n", "-2e1", "", "\n", "nan", "inf", "1 2", "true"]
    objects = ['{"reward": 1}', '{"a": 2}', '{"reward": 0, "b": 0.5}', '{"a": true}', "", "1"]
    objects += ['{"a": "1"}', '{"a": NaN}', '{"a": 1e999}', '{"a": null}', "[1]", "{"]
    cases = [{}, *({"verifier__reward_txt": text} for text in texts)]
    cases += [{"verifier__reward_json": text, "verifier__reward_txt": "7"} for text in objects]
    folders = [write_task(tmp_path / str(n), **files) for n, files in enumerate(cases)]
    expected = ask_harbor(REWARDS, folders, tmp_path)
    assert sum(rewards is not None for rewards in expected) == 7
    for folder, rewards in zip(folders, expected, strict=True):
        variables = {"REWARD_DIR": str(folder / "verifier")}
        printed = subprocess.check_output(["/bin/sh", "-c", PRINT_REWARD], env=variables, text=True)
        if rewards is None:
            with pytest.raises(AgentFailedError):
                read_reward(printed, "reward")
        elif len(rewards) == 1:
            assert [read_reward(printed, "reward")] == [*rewards.values()]
        else:
            assert read_reward(printed, "reward") == rewards | {"score": rewards["reward"]}
