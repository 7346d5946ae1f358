"""The command lines with which each runtime runs a step.

A step is a shell that reads its script from standard input, so no runtime sees a variable or the
text of a task.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

from config.errors import first_line
from rollout.environments.workspaces.task import REWARDS, Phase, Task

SHELL = ["/bin/sh", "-s"]
PROBE_TIMEOUT_S = 30.0
# These are what a task may need besides its own settings.
IMAGE, IMAGE_FILE, NO_IMAGE, NO_NETWORK, PATHS = "image", "file", "no image", "offline", "paths"
APPTAINER_SOURCE = re.compile(r"\w+://|(docker|oci)-(archive|daemon):")
SYSTEM_FOLDERS = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"]
# The rest of /etc may hold passwords and keys.
SYSTEM_SETTINGS = (
    "alternatives group hosts ld.so.cache localtime nsswitch.conf os-release passwd protocols "
    "resolv.conf services ssl/certs pki/tls/certs pki/ca-trust"
)


class Mount(NamedTuple):
    source: str
    target: str
    is_writable: bool = False

    def __str__(self) -> str:
        return f"{self.source}:{self.target}:{'rw' if self.is_writable else 'ro'}"


@dataclass(frozen=True)
class Step:
    """One container or sandbox."""

    name: str
    task: Task
    phase: Phase
    image: str
    mounts: list[Mount]
    scratch: Path
    """A folder of the node for what ends with the step. It holds tmp, home and rewards."""
    has_writable_image: bool


class Runtime:
    """The bare host, which isolates nothing. The other runtimes add to it."""

    name = program = "host"
    honours: ClassVar = {NO_IMAGE}
    can_build = False
    has_own_network = False
    """Whether it takes the network from a step by itself."""

    def absence(self) -> str | None:
        """Return why it cannot be used on this node, if it cannot."""
        return None

    def image_for(self, task: Task, folder: Path) -> tuple[str, list[str]]:
        """Return the image of the task's steps, and any command that has to make it first."""
        return "", []

    def storage(self, folder: Path, name: str) -> str:
        """Make the place for a kept folder, and return the source of its mounts."""
        (folder / name).mkdir()
        return str(folder / name)

    def command(self, step: Step) -> list[str]:
        return SHELL

    def variables(self, step: Step) -> dict[str, str] | None:
        """Return the variables of that command, or None if it keeps the job's from the step."""
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
        folders = {"HOME": str(step.scratch / "home"), "TMPDIR": str(step.scratch / "tmp")}
        return {"PATH": path, "LANG": "C.UTF-8", **folders}

    def stop_command(self, step: Step) -> list[str]:
        """Return any command that ends what the death of the step's own command leaves running."""
        return []

    def discard_command(self, sources: list[str]) -> list[str]:
        """Return any command that removes kept folders which do not lie in the workspace's."""
        return []

    def _failure_of(self, *arguments: str) -> str | None:
        if not shutil.which(self.program):
            return "is not installed"
        try:
            done = subprocess.run(
                [self.program, *arguments],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=PROBE_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"does not work ({first_line(error)})"
        cause = done.stderr.strip().partition("\n")[0]
        return f"does not work ({cause:.200})" if done.returncode else None


class Bubblewrap(Runtime):
    """A sandbox in which the node's programs are read-only, and its other files are absent."""

    name, program = "bubblewrap", "bwrap"
    honours: ClassVar = {NO_IMAGE, NO_NETWORK, PATHS}
    # As root, bubblewrap would leave the capabilities with which a mount can be made writable.
    isolation = "--unshare-all --unshare-user --share-net --uid 0 --gid 0 --cap-drop ALL"

    def absence(self) -> str | None:
        return self._failure_of(*self._system(), "true")

    def command(self, step: Step) -> list[str]:
        own = {"tmp": "/tmp", "home": "/root", "rewards": REWARDS}
        scratch = [Mount(str(step.scratch / name), target, True) for name, target in own.items()]
        line = [shutil.which(self.program) or self.program, *self._system()]
        for mount in (*scratch, *step.mounts):
            line += ["--bind" if mount.is_writable else "--ro-bind", mount.source, mount.target]
        return [*line, "--remount-ro", "/", "--chdir", "/", *SHELL]

    def variables(self, step: Step) -> dict[str, str]:
        path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        return {"PATH": path, "LANG": "C.UTF-8", "HOME": "/root"}

    def _system(self) -> list[str]:
        line = [*self.isolation.split(), "--die-with-parent", "--proc", "/proc", "--dev", "/dev"]
        for path in (*SYSTEM_FOLDERS, *(f"/etc/{name}" for name in SYSTEM_SETTINGS.split())):
            line += ["--ro-bind-try", path, path]
        return line


class Apptainer(Runtime):
    """A container without a daemon, which cannot build from a Dockerfile."""

    name = program = "apptainer"
    honours: ClassVar = {IMAGE, IMAGE_FILE, NO_NETWORK, PATHS}
    isolation = "--containall --no-privs --no-eval --no-mount hostfs,bind-paths,cwd"

    def absence(self) -> str | None:
        return self._failure_of("--version")

    def image_for(self, task: Task, folder: Path) -> tuple[str, list[str]]:
        assert task.image
        if is_image_file(task.image):
            return str(Path(task.image).expanduser().absolute()), []
        source = task.image if APPTAINER_SOURCE.match(task.image) else f"docker://{task.image}"
        file = str(folder / f"{_digest(source)}.sif")
        return file, [self.program, "build", "--force", file, source]

    def command(self, step: Step) -> list[str]:
        line = [self.program, "--silent", "exec", *self.isolation.split()]
        line += ["--workdir", str(step.scratch), "--pwd", "/"]
        line += ["--writable-tmpfs"] if step.has_writable_image else []
        # The owner of the kernel's settings needs no capability to change them.
        own = [Mount("/proc/sys", "/proc/sys"), Mount(str(step.scratch / "rewards"), REWARDS, True)]
        for mount in (*own, *step.mounts):
            line += ["--bind", str(mount)]
        return [*line, step.image, *SHELL]

    def variables(self, step: Step) -> dict[str, str]:
        # A cluster may use these to add its file systems, and with them the tests, to any
        # container.
        added = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_(BIND|MOUNT|OVERLAY|HOME))")
        usual = ("PATH", "HOME", "USER", "LD_LIBRARY_PATH", "APPTAINER", "SINGULARITY", "XDG_")
        return {
            name: value
            for name, value in os.environ.items()
            if name.startswith(usual) and not added.match(name)
        }


class Docker(Runtime):
    """A container that a daemon runs, so that it outlives the command that has started it."""

    name = program = "docker"
    honours: ClassVar = {IMAGE, PATHS, "cpus", "memory_mb", "user"}
    can_build = has_own_network = True

    def absence(self) -> str | None:
        return self._failure_of("ps", "--quiet")

    def image_for(self, task: Task, folder: Path) -> tuple[str, list[str]]:
        if not (context := task.build_context):
            return task.image or "", []
        tag = f"localhost/tandem-task:{_digest(str(context))}"
        return tag, [self.program, "build", "--quiet", "--tag", tag, str(context)]

    def storage(self, folder: Path, name: str) -> str:
        # It is a volume, since the user could not remove what the container's root has written.
        return f"{folder.parent.name}-{folder.name}-{name}"

    def command(self, step: Step) -> list[str]:
        task, phase = step.task, step.phase
        line = [self.program, "run", "--interactive", f"--name={step.name}"]
        line += [f"--network={'host' if phase.has_network else 'none'}", "--workdir=/"]
        line += ["--security-opt=label=disable", f"--tmpfs={REWARDS}:mode=1777"]
        line += ["--cap-drop=NET_RAW", "--log-driver=none"]
        line += [] if step.has_writable_image else ["--read-only", "--tmpfs=/tmp:exec"]
        line += [f"--user={phase.user}"] if phase.user else []
        line += [f"--cpus={task.cpus:g}"] if task.cpus else []
        line += [f"--memory={task.memory_mb}m"] if task.memory_mb else []
        line += [f"--volume={mount}" for mount in step.mounts]
        return [*line, f"--entrypoint={SHELL[0]}", step.image, *SHELL[1:]]

    def variables(self, step: Step) -> None:
        return None

    def stop_command(self, step: Step) -> list[str]:
        return [self.program, "rm", "--force", "--volumes", step.name]

    def discard_command(self, sources: list[str]) -> list[str]:
        return [self.program, "volume", "rm", "--force", *sources]


class Podman(Docker):
    name = program = "podman"

    def stop_command(self, step: Step) -> list[str]:
        # Unlike Docker, it would give the agent ten seconds to go on.
        return [*super().stop_command(step)[:-1], "--time=0", step.name]


def all_runtimes() -> list[Runtime]:
    """Return the runtimes in the order in which they are preferred."""
    return [Docker(), Podman(), Apptainer(), Bubblewrap(), Runtime()]


def is_image_file(image: str) -> bool:
    """Return whether an image is named by its path."""
    return image.startswith(("/", ".", "~")) or image.endswith(".sif")


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=8).hexdigest()
