"""What the service learns of an agent's real process: its output, and whose fault its end is."""

import asyncio
import json
import os
from contextlib import closing

import pytest

from config.errors import UserError
from config.schema import AgentConfig
from rollout.environments.agents.handles import AgentProcess, Launcher

KEY = "0123456789abcdef"


def run_in_turn(settings, inputs, tmp_path, forwards_output=False):
    """Run an agent for each input, from one launcher, and return the ended processes."""

    async def run(launcher, text):
        (tmp_path / "input").write_text(text)
        with (tmp_path / "input").open() as file:
            process = AgentProcess(launcher, KEY, file.fileno(), forwards_output)
        await process.ended
        return process

    with closing(Launcher(settings, "", 60)) as launcher:
        return [asyncio.run(run(launcher, text)) for text in inputs]


def run_scripts(scripts, tmp_path, pass_env=(), **options):
    settings = AgentConfig(command="exec sh", pass_env=list(pass_env))
    return run_in_turn(settings, scripts, tmp_path, **options)


def test_a_long_last_line_is_kept_whole_and_earlier_lines_are_not(tmp_path):
    script = """yes | head -c 9000000; printf '{"score": 1, "trace": "%05000000d"}\\n' 0"""
    [process] = run_scripts([script], tmp_path)
    assert json.loads(process.stdout) == {"score": 1, "trace": "0" * 5_000_000}


def test_a_dead_launcher_is_an_outage_and_is_replaced(tmp_path):
    lost, failed, well = run_scripts(["kill -9 $PPID; sleep 60", "kill -9 $$", "true"], tmp_path)
    assert lost.is_outage and "starts the agents has died" in lost.ended.result()
    assert not failed.is_outage and "SIGKILL" in failed.ended.result()
    assert (well.is_outage, well.ended.result()) == (False, None)


def test_a_failure_to_fork_is_an_outage(tmp_path):
    source = "import os\ndef refuse(): raise BlockingIOError\nos.fork = refuse\nrun = lambda *_: 0"
    (tmp_path / "agent.py").write_text(source)
    settings = AgentConfig(path=os.fspath(tmp_path / "agent.py"))
    for process in run_in_turn(settings, ["", ""], tmp_path):
        assert process.is_outage and "cannot be started" in process.ended.result()


def test_forwarded_output_has_no_escape_codes_and_no_key_even_in_pieces(tmp_path, capsys):
    script = (
        r"printf '\033]0;title\007\033[3'; sleep 0.1; printf '1mred\033[0m\r\n\033c01234567';"
        " sleep 0.1; printf 89abcdef"
    )
    run_scripts([script], tmp_path, forwards_output=True)
    assert capsys.readouterr().err == "red\n\\x1bc<the episode's key>"


def test_an_agent_that_dies_of_the_signal_for_the_whole_job_is_an_outage(tmp_path):
    stopped, alone = run_scripts(["kill $PPID $$", "kill $$"], tmp_path)
    assert (stopped.is_outage, alone.is_outage) == (True, False)


def test_an_agent_has_only_the_secrets_that_are_passed(tmp_path, monkeypatch):
    withheld = {
        "HF_TOKEN": "abcdefgh",
        "DB_PASSWORD": "hunter",
        "JUDGE": "sk-" + "a1" * 12,
        "DATABASE_URL": "postgres://me:pw@db/x",
    }
    kept = {
        "SEARCH_API_KEY": "s3arch-key",
        "MAX_TOKEN": "512",
        "TASK": "sums",
        "PWD": os.fspath(tmp_path),
    }
    for name, value in (withheld | kept).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    script = "cat /proc/$$/environ /proc/$PPID/environ"
    [process] = run_scripts([script], tmp_path, pass_env=["SEARCH_API_KEY"])
    variables = set(process.stdout.decode().split("\0"))
    seen = {name for name, value in (withheld | kept).items() if f"{name}={value}" in variables}
    assert seen == set(kept)
    with pytest.raises(UserError, match="pass_env names ABSENT_KEY, which is not set"):
        run_scripts([], tmp_path, pass_env=["ABSENT_KEY"])
    (tmp_path / "agent.py").write_text("import os; os.environ['HF_TOKEN']")
    with pytest.raises(UserError, match=r"KeyError: 'HF_TOKEN'.*agent.pass_env=\[HF_TOKEN\]"):
        Launcher(AgentConfig(path="agent.py"), "", 60)
