"""Tasks in Harbor's format, and an image of this machine's own programs, so that none is pulled."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

PROGRAMS = "sh bash cat chmod cp env ln ls mkdir mkfifo rm setsid sleep touch yes mount"
# This asks the model once, with nothing but bash.
ASK = r"""
address=${OPENAI_BASE_URL#http://}; address=${address%/v1}
body='{"messages": [{"role": "user", "content": "Sum?"}]}'
ask() {
  exec 3<>"/dev/tcp/${address%:*}/${address#*:}"
  printf 'POST /v1/chat/completions HTTP/1.0\r\nX-Api-Key: %s\r\nContent-Length: %s\r\n\r\n%s' \
    "$OPENAI_API_KEY" "${#body}" "$body" >&3
  cat <&3
}
ask > reply.txt
"""
DOCKERFILE = "FROM localhost/tandem-test\nWORKDIR /app\nCOPY agent.sh .\n"
OFFLINE = '[environment]\nnetwork_mode = "no-network"\n'
PAY = "echo 1 > /logs/verifier/reward.txt"


def write_task(folder, agent="", test=PAY, toml=OFFLINE, dockerfile=DOCKERFILE, **files):
    """The task's agent is `bash agent.sh`. `files` are further ones, with __ for / and _ for ."""
    contents = {
        "instruction.md": f"Solve {folder.name}.\n",
        "task.toml": toml,
        "environment/Dockerfile": dockerfile,
        "environment/agent.sh": ASK + agent,
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
    }
    contents |= {name.replace("__", "/").replace("_", "."): text for name, text in files.items()}
    for name, text in contents.items():
        if text is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    return folder


def write_image(root):
    """Write the files of an image, in which /app already holds one."""
    for folder in ("usr/bin", "etc", "root", "tmp", "var/tmp", "dev", "proc", "sys", "app"):
        (root / folder).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    (root / "app/from_image.txt").write_text("image")
    for program in map(shutil.which, PROGRAMS.split()):
        shutil.copy(program, root / "usr/bin")
        for library in re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True)):
            (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, root / library[1:])
    return root


def skip_unless_it_runs(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        pytest.skip(f"{command[0]} does not run here: {done.stderr.strip()[-200:]}")


def require_bubblewrap():
    skip_unless_it_runs("bwrap", "--unshare-all", "--ro-bind", "/", "/", "true")


def import_image(engine, folder):
    """Give Docker or Podman the image that `DOCKERFILE` names."""
    if engine == "docker" and not os.environ.get("TANDEM_TEST_DOCKER"):
        pytest.skip("TANDEM_TEST_DOCKER=1 lets the tests use this machine's Docker daemon")
    archive = shutil.make_archive(folder / "image", "tar", write_image(folder / "root"))
    skip_unless_it_runs(engine, "import", archive, "localhost/tandem-test")


def settings_of(runtime, folder):
    """Return the workspace's settings for this runtime, or skip the test if it does not run."""
    if runtime == "bubblewrap":
        require_bubblewrap()
        return "runtime:bubblewrap,image:host"
    if runtime == "apptainer":
        skip_unless_it_runs(
            "apptainer", "build", folder / "image.sif", write_image(folder / "root")
        )
        return f"runtime:apptainer,image:{folder}/image.sif"
    import_image(runtime, folder)
    skip_unless_it_runs(runtime, "run", "--rm", "--pull=never", "localhost/tandem-test", "ls")
    return f"runtime:{runtime},network:true"


def sleepers(seconds):
    """Return the processes that run `sleep` for so long."""
    processes = psutil.process_iter(["cmdline"])
    return [one for one in processes if one.info["cmdline"] == ["sleep", str(seconds)]]


def workspace_folders(temporary):
    return list(Path(temporary).glob("*tandem-workspaces-*"))
