"""What is said of tasks and of a workspace's settings before step 1."""

import re
from contextlib import nullcontext

import pytest

from config.errors import UserError
from rollout.environments.workspaces import runtimes
from rollout.environments.workspaces.choice import Chooser
from rollout.tokenizer import Tokenizer
from tests.support.launches import ROLLOUT, ROOT, config_with
from tests.support.models import write_chat_model
from tests.support.workspaces import DOCKERFILE, require_bubblewrap, write_task
from trainer.checks.workspaces import workspace_findings
from trainer.console.findings import run_check
from trainer.data.mixed_rows import MixedRows
from trainer.data.splits import load_splits
from trainer.run.digests import input_digests

AGENT = f"{ROLLOUT}.agent"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("model"))


def config_of(settings, *overrides, command="bash agent.sh"):
    workspace = f"{AGENT}.workspace={{enable:true,{settings}}}".replace(",}", "}")
    return config_with(f"{AGENT}.command='{command}'", workspace, *overrides)


def choose(monkeypatch, present, folder, settings=""):
    """Choose on a node that has only these runtimes."""
    for kind in (runtimes.Docker, runtimes.Apptainer, runtimes.Bubblewrap):
        monkeypatch.setattr(kind, "absence", lambda own: None if own.name in present else "is gone")
    return Chooser(config_of(settings).rollout.agent).choose(folder)


def test_the_first_runtime_that_suits_is_chosen_and_never_the_host(monkeypatch, tmp_path):
    every = ["docker", "podman", "apptainer", "bubblewrap"]
    online, offline = write_task(tmp_path / "online", toml=""), write_task(tmp_path / "offline")
    for present, folder, settings, expected in [
        (every, online, "", "docker"),
        (every[1:], online, "", "podman"),
        (every, offline, "", "apptainer"),
        (every, online, "image:/images/a.sif", "apptainer"),
        (every, online, "image:host", "bubblewrap"),
        (every, None, "", "bubblewrap"),
        (every, None, "image:debian,network:true", "docker"),
        ([], None, "runtime:host", "host"),
    ]:
        assert choose(monkeypatch, present, folder, settings).runtime.name == expected
    for present, folder, settings, message in [
        ([], None, "", "bubblewrap is gone. Install bubblewrap, or set .*runtime=host"),
        (["bubblewrap"], online, "", "bubblewrap runs no image .*image=host"),
        (["docker"], offline, "", "docker cannot take the agent's network away"),
        ([], online, "runtime:host,image:host", "host has no /tests"),
    ]:
        with pytest.raises(UserError, match=message):
            choose(monkeypatch, present, folder, settings)


def test_what_a_runtime_cannot_honour_is_refused_by_name(monkeypatch, tmp_path):
    settings = {
        "cpus": "[environment]\ncpus = 2",
        "memory_mb": '[environment]\nmemory = "2G"',
        "user": '[agent]\nuser = "ann"',
        "gpus": "[environment]\ngpus = 1",
        "os": '[environment]\nos = "Windows"',
        "healthcheck": '[environment.healthcheck]\ncommand = "true"',
        "mcp_servers": '[[environment.mcp_servers]]\nname = "a"',
        "allowed_hosts": '[verifier]\nnetwork_mode = "allowlist"',
        "environment_mode": "[verifier.environment]",
        "steps": '[[steps]]\nname = "a"',
    }
    lines = [
        "RUN make",
        "ADD a.tar .",
        "COPY agent.sh /opt/",
        "USER ann",
        "ENTRYPOINT a",
        "ENV A b",
    ]
    tasks = {name: write_task(tmp_path / name, toml=toml) for name, toml in settings.items()}
    for line in lines:
        name = line.split()[0]
        tasks[name] = write_task(tmp_path / name, toml="", dockerfile=DOCKERFILE + line)
    compose = {"environment__docker-compose_yaml": ""}
    tasks["docker-compose.yaml"] = write_task(tmp_path / "compose", toml="", **compose)
    monkeypatch.setattr(runtimes.Bubblewrap, "absence", lambda _: None)
    monkeypatch.setattr(runtimes.Docker, "absence", lambda _: None)
    sandbox, docker, ignoring = (
        Chooser(config_of(text).rollout.agent)
        for text in ("image:host", "runtime:docker", f"image:host,ignore:[{','.join(tasks)}]")
    )
    for name, task in tasks.items():
        with pytest.raises(UserError, match=f"bubblewrap cannot honour {name} "):
            sandbox.choose(task)
        ignoring.choose(task)
        if name in ("cpus", "memory_mb", "user", "RUN", "ADD", "COPY", "USER", "ENV"):
            docker.choose(task)
        else:
            with pytest.raises(UserError, match=f"cannot honour {name} "):
                docker.choose(task)


def test_a_task_that_is_broken_or_open_to_its_agent_is_refused(monkeypatch, tmp_path):
    cases = {
        "agent.timeout_sec in task.toml": {"toml": '[agent]\ntimeout_sec = "long"'},
        "cannot be read: Expected": {"toml": "[agent"},
        "no tests/test.sh": {"tests__test_sh": None},
        "copies ../tests, which is not in": {"dockerfile": DOCKERFILE + "COPY ../tests ."},
        "names no working folder": {"dockerfile": "FROM a"},
        "works in /": {"dockerfile": "FROM a\nWORKDIR /"},
        "write to /logs, which overlaps /logs/verifier": {"dockerfile": "FROM a\nWORKDIR /logs"},
        "needs the variable HF_TOKEN": {"toml": '[environment.env]\nA = "${HF_TOKEN}"'},
    }
    monkeypatch.setenv("HF_TOKEN", "not-for-the-model")
    monkeypatch.setattr(runtimes.Bubblewrap, "absence", lambda _: None)
    chooser = Chooser(config_of("image:host").rollout.agent)
    for number, (message, files) in enumerate(cases.items()):
        with pytest.raises(UserError, match=message):
            chooser.choose(write_task(tmp_path / str(number), **files))
    with pytest.raises(UserError, match="could read the tests"):
        task = write_task(tmp_path / "mounted")
        choose(monkeypatch, ["bubblewrap"], task, f"image:host,mounts:[{tmp_path}]")


@pytest.mark.parametrize(
    ("command", "override", "message"),
    [
        ('a --task="$TASK" "Do: $TASK" $TASKS', "printed_score=null", None),
        ("a --task=$TASK", "printed_score=null", 'Write "$TASK"'),
        ("a $TASK", "printed_score=null", 'Write "$TASK"'),
        ("a", "printed_score=true", "can print any score"),
        ("a", "workspace={enable:false,verifier:b}", None),
        ("a", "command=null", "where a command runs"),
    ],
)
def test_settings_that_cannot_work_are_refused(command, override, message):
    with pytest.raises(UserError, match=re.escape(message)) if message else nullcontext():
        config_of("", f"{AGENT}.{override}", command=command)


def test_a_command_never_gets_the_bare_host_by_a_forgotten_key():
    with pytest.raises(UserError, match=r"Set .*workspace\.enable=true"):
        config_with(f"{AGENT}.command=ls", f"{AGENT}.workspace.verifier=ls")
    own = [f"environments.a.{AGENT}.command=cat", f"environments.b.{AGENT}.path=agent.py"]
    environments = config_of("verifier:ls", *own).environments
    assert [values.get(f"{AGENT}.workspace.enable") for values in environments.values()] == [
        None,
        False,
    ]


def splits_of(model, files, config=None):
    config = (config or config_of("")).with_values({"data.train_files": [str(files)]})
    return load_splits(config.with_values({"data.val_files": []}), Tokenizer(model, config.model))


def test_task_folders_are_rows_that_change_with_their_tests(model, tmp_path):
    text = "<!-- A canary: 123 -->\n\n# Title\nDo it.\n"
    first, _ = write_task(tmp_path / "a1", instruction_md=text), write_task(tmp_path / "b1")
    rows = splits_of(model, tmp_path)[0]
    assert [rows[n].messages[0]["content"] for n in (0, 1)] == ["# Title\nDo it.\n", "Solve b1.\n"]
    assert len(splits_of(model, first)[0]) == len(splits_of(model, tmp_path / "b*")[0]) == 1
    (first / "tests" / "test.sh").write_text("exit")
    is_same = splits_of(model, tmp_path)[0].identities() == rows.identities()
    assert is_same.tolist() == [False, True]
    with pytest.raises(UserError, match=r"is a task of Harbor's.*workspace\.enable=true"):
        splits_of(model, tmp_path, config_with(f"{AGENT}.command=ls"))


def findings(model, files, settings="", **options):
    require_bubblewrap()
    config = config_of(f"image:host,{settings}", f"data.train_files={files}", **options)
    checks = run_check("workspace", workspace_findings(config, *splits_of(model, files, config)))
    return "\n".join(f"{finding.status}: {finding.text}" for finding in checks)


@pytest.mark.slow
def test_the_recipes_tasks_are_solved_by_their_solutions(model):
    said = findings(model, ROOT / "examples/harbor/tasks")
    assert "pass: 3 task(s) were tried, and 3 of them with their own solution." in said


@pytest.mark.slow
def test_a_task_whose_solution_the_verifier_cannot_see_is_refused(model, tmp_path):
    test = "ls /tmp/out; echo $((! $?)) > /logs/verifier/reward.txt"
    task = write_task(tmp_path / "task", test=test, solution__solve_sh="touch /tmp/out")
    assert f"fail: {task}: The task's own solution scores 0." in findings(model, task)
    assert "fail" not in findings(model, task, "keep:[/tmp]")


@pytest.mark.slow
def test_the_trial_names_what_would_fail_every_episode(model, tmp_path):
    task = write_task(tmp_path / "task")
    assert "has no program mini." in findings(model, task, command="A=1 mini --yes")
    assert "The set-up ended with exit status 127" in findings(model, task, "setup:nothing")
    assert "bring their own files and verifier" in findings(model, task, "verifier:'true'")
    assert "wrote neither" in findings(model, write_task(tmp_path / "silent", test="exit"))
    assert "warn: The agent shares" in findings(model, write_task(tmp_path / "online", toml=""))
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "Do it."}')
    assert "fail: Nothing scores" in findings(model, rows)
    assert "could read the data" in findings(model, rows, f"verifier:'true',files:{tmp_path}")
    assert "warn: On the bare host" in findings(model, rows, "verifier:'true',runtime:host")


def test_a_checkpoint_records_the_verifiers_folder(model, tmp_path):
    (tests := tmp_path / "tests").mkdir()
    config = config_of(f"tests:{tests},verifier:ls")
    splits = [MixedRows({"": rows}) for rows in splits_of(model, write_task(tmp_path / "task"))]
    before = input_digests(config, *splits)
    (tests / "case.txt").write_text("new")
    [(changed, _)] = input_digests(config, *splits).items() - before.items()
    assert changed == f"the folder of {AGENT}.workspace.tests"


@pytest.mark.slow
def test_a_verifier_whose_programs_the_agent_could_replace_is_refused(model, tmp_path):
    dockerfile = f'{DOCKERFILE}\nENV PATH="/app/.venv/bin:$PATH"\n'
    task = write_task(tmp_path / "task", dockerfile=dockerfile)
    assert "PATH leads into /app" in findings(model, task)
    assert "fail" not in findings(model, task, "ignore:[PATH]")


def test_no_agent_gets_another_tasks_secret_or_another_environments_data(
    model, tmp_path, monkeypatch
):
    require_bubblewrap()
    monkeypatch.setenv("JUDGE_KEY", "hunter2hunter2")
    write_task(tmp_path / "tasks/plain")
    write_task(tmp_path / "tasks/judged", toml='[verifier.env]\nKEY = "${JUDGE_KEY}"\n')
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/answers.jsonl").touch()
    config = config_of(
        f"image:host,mounts:[{tmp_path}/tools]",
        f"{AGENT}.pass_env=[JUDGE_KEY]",
        f"actor_rollout_ref.model.path={model}",
        f"environments.code.data.train_files={tmp_path}/tasks",
        f"environments.other.data.train_files={tmp_path}/tools/*.jsonl",
    ).by_environment["code"]
    splits = load_splits(config, Tokenizer(model, config.model))
    secret, data = run_check("workspace", workspace_findings(config, *splits))
    assert "Only some tasks' verifiers ask for JUDGE_KEY" in secret.text
    assert f"could read the data in {tmp_path}/tools/answers.jsonl" in data.text
