"""What a workspace is made of, and what it needs from a runtime."""

from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from config.schema import ROLLOUT, WorkspaceConfig

KEY = f"{ROLLOUT}.agent.workspace"
DEFAULT_WORKDIR = "/workspace"
TESTS, REWARDS, SOLUTION = "/tests", "/logs/verifier", "/solution"
OWN_PROGRAMS = "host"
"""The name of the image that is no image."""


@dataclass(frozen=True)
class Phase:
    """How the set-up, the agent or the verifier runs."""

    command: str = ""
    timeout_s: float | None = None
    has_network: bool = False
    user: str | None = "0"
    """None stands for the image's own user."""
    variables: dict[str, str] = field(default_factory=dict)
    """A value may be ${NAME} or ${NAME:-default}, which stands for a variable of the job."""


@dataclass(frozen=True)
class Task:
    """All that a workspace needs to know of a row, apart from its text."""

    workdir: str
    kept: list[str]
    """The folders that pass from step to step."""
    setup: Phase
    agent: Phase
    verifier: Phase
    image: str | None = None
    """None stands for the node's own programs."""
    build_context: Path | None = None
    """The folder from whose Dockerfile the image is built."""
    copies: list[tuple[Path, str]] = field(default_factory=list)
    """Files and folders of the node, each with the path that it gets in the workspace."""
    exports: list[str] = field(default_factory=list)
    """The shell's assignments that a Dockerfile's ENV stands for."""
    tests: Path | None = None
    solution: Phase | None = None
    folder: Path | None = None
    """The folder of a Harbor task."""
    cpus: float | None = None
    memory_mb: int | None = None
    needs: frozenset[str] = frozenset()
    """The settings that not every runtime can honour, by their names in the task's files."""


def plain_task(config: WorkspaceConfig) -> Task:
    """Return the task of the rows that are not Harbor's."""
    workdir = config.workdir or DEFAULT_WORKDIR
    # Whoever names the bare host gets its network.
    has_network = config.runtime == "host" if config.network is None else config.network
    return Task(
        workdir,
        outermost([workdir, *config.keep]),
        setup=Phase(config.setup or "", config.timeout_s, has_network),
        agent=Phase(has_network=has_network),
        verifier=Phase(config.verifier or "", config.timeout_s, has_network),
        image=None if config.image == OWN_PROGRAMS else config.image,
        copies=[(on_node(config.files), workdir)] if config.files else [],
        tests=on_node(config.tests) if config.tests else None,
    )


def on_node(path: str) -> Path:
    return Path(path).expanduser().resolve()


def is_within(path: str | Path, folder: str | Path) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def outermost(folders: list[str]) -> list[str]:
    """Return the folders that lie in none of the others, without the root."""
    unique = [one for one in dict.fromkeys(str(PurePosixPath(f)) for f in folders) if one != "/"]
    return [
        folder
        for folder in unique
        if not any(is_within(folder, other) for other in unique if other != folder)
    ]
