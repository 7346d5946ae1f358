"""What Docker or Podman can confirm without starting a container."""

import json
import subprocess
import tarfile
from contextlib import closing
from dataclasses import replace

import pytest

from config.schema import WorkspaceConfig
from rollout.environments.workspaces.cleaner import Cleaner
from rollout.environments.workspaces.harbor import read_task
from rollout.environments.workspaces.runtimes import Docker, Mount, Podman, Step
from tests.rollout.workspaces.test_episodes import in_workspace
from tests.support.agents import row_of
from tests.support.launches import wait_until
from tests.support.workspaces import (
    DOCKERFILE,
    import_image,
    require_bubblewrap,
    skip_unless_it_runs,
    write_task,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[Podman(), Docker()], ids=lambda engine: engine.name)
def engine(request, tmp_path_factory):
    import_image(request.param.program, tmp_path_factory.mktemp("image"))
    yield request.param
    subprocess.run([request.param.program, "rmi", "localhost/tandem-test"], capture_output=True)


def output(*command):
    return subprocess.check_output(command, text=True)


def test_a_dockerfile_gives_the_same_files_and_variables_as_its_build(engine, tmp_path):
    require_bubblewrap()
    dockerfile = DOCKERFILE + (
        "COPY a.txt renamed.txt\nCOPY a.txt folder/ into/\nCOPY folder /app/copy\n"
        'COPY ["a.txt", "with space/"]\nCOPY a.txt copy\nCOPY a.txt /app/into/deep/..\n'
        "WORKDIR sub\nCOPY . .\nWORKDIR ..\n"
        "ENV X=1 \\\n  Y=\"two $X\" Z='$X'\nENV X=${X}2\n"
    )
    files = {"environment__a_txt": "a", "environment__folder__inner__b_txt": "b"}
    folder = write_task(tmp_path / "task", dockerfile=dockerfile, **files)
    image, build = engine.image_for(read_task(folder, WorkspaceConfig(), True), tmp_path)
    output(*build)
    container = output(engine.program, "create", image, "ls").strip()
    try:
        output(engine.program, "export", f"--output={tmp_path}/built.tar", container)
        variables = json.loads(output(engine.program, "inspect", image))[0]["Config"]["Env"]
    finally:
        output(engine.program, "rm", container)
        output(engine.program, "rmi", image)
    with tarfile.open(tmp_path / "built.tar") as archive:
        built = {f"/{one.name}" for one in archive if one.isfile() and one.name.startswith("app/")}
    ending = in_workspace(
        row_of({"harbor_task": str(folder)}),
        lambda workspace: workspace.run_agent("find /app -type f; env | grep '^[XYZ]='"),
        "command=ls",
        "workspace={enable:true,image:host}",
    )
    expected = built - {"/app/from_image.txt"} | {one for one in variables if one[0] in "XYZ"}
    assert set(ending.log.splitlines()) == expected


def test_a_steps_container_has_its_settings_and_is_removed(engine, tmp_path):
    toml = "[agent]\nuser = 1000\n[environment]\ncpus = 1.5\nmemory_mb = 64"
    task = read_task(write_task(tmp_path / "task", toml=toml), WorkspaceConfig(), True)

    def create(folder, name):
        mounts = [Mount(engine.storage(folder / "0", name), "/app", True), Mount("/usr", "/tests")]
        name, phase = f"{folder.name}-0-{name}", replace(task.agent, has_network=False)
        step = Step(name, task, phase, "localhost/tandem-test", mounts, tmp_path, False)
        program, _, *arguments = engine.command(step)
        output(program, "create", *arguments)
        return step

    def listed(folder):
        names = output(engine.program, "ps", "--all", "--format={{.Names}}").split()
        names += output(engine.program, "volume", "ls", "--quiet").split()
        return [name for name in names if name.startswith(folder.name)]

    with closing(Cleaner()) as cleaner:
        cleaner.expect_containers(engine.program)
        step = create(cleaner.folder, "first")
        [found] = json.loads(output(engine.program, "container", "inspect", step.name))
        host = found["HostConfig"]
        assert (found["Config"]["User"], found["Path"], found["Args"]) == (
            "1000",
            "/bin/sh",
            ["-s"],
        )
        assert (host["NanoCpus"], host["Memory"]) == (1.5e9, 2**26)
        assert (host["NetworkMode"], host["ReadonlyRootfs"]) == ("none", True)
        mounts = {mount["Destination"]: mount["RW"] for mount in found["Mounts"]}
        assert mounts == {"/app": True, "/tests": False}
        output(*engine.stop_command(step))
        output(*engine.discard_command([step.mounts[0].source]))
        assert not listed(cleaner.folder)
        create(cleaner.folder, "abandoned")
        assert len(listed(cleaner.folder)) == 2
    wait_until(lambda: not listed(cleaner.folder), 30)


def test_apptainer_converts_an_image_of_dockers_and_keeps_its_variables(engine, tmp_path):
    skip_unless_it_runs("apptainer", "--version")
    folder = write_task(tmp_path / "task", dockerfile=DOCKERFILE + "ENV BUILT=yes")
    image, build = engine.image_for(read_task(folder, WorkspaceConfig(), True), tmp_path)
    output(*build)
    output(engine.program, "save", f"--output={tmp_path}/saved.tar", image)
    output(engine.program, "rmi", image)
    ending = in_workspace(
        row_of(),
        lambda workspace: workspace.run_agent("echo $BUILT; ls"),
        "command=ls",
        "workspace={enable:true,runtime:apptainer,workdir:/app}",
        f"workspace.image='docker-archive:{tmp_path}/saved.tar'",
    )
    assert ending.log.split() == ["yes", "agent.sh", "from_image.txt"]
