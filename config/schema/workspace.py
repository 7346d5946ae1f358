"""Settings for the place in which a coding agent works."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import setting


@dataclass(frozen=True)
class WorkspaceConfig:
    """A fresh folder for each episode of a command, in a container or a sandbox."""

    enable: bool = setting(False)
    """Run the agent's command in a workspace, with its task in the variable TASK."""
    runtime: Literal["auto", "docker", "podman", "apptainer", "bubblewrap", "host"] = setting(
        "auto"
    )
    """What isolates a workspace; auto takes the first that suits the task, but never host."""
    image: str | None = setting(None)
    """Container image, or host for this node's own programs; null is a Harbor task's image, and
    host for other rows."""
    workdir: str | None = setting(None)
    """Working folder, unless a Harbor task names one; null is /workspace for other rows."""
    keep: list[str] = setting([])
    """Further folders of the workspace in which the verifier sees the agent's changes."""
    mounts: list[str] = setting([])
    """Folders of the node that the workspace can read, such as the agent's virtual environment."""
    network: bool | None = setting(None)
    """Let the workspace use the node's network; null follows a Harbor task, and is off for other
    rows."""
    files: str | None = setting(None)
    """Folder whose content is copied into each working folder."""
    setup: str | None = setting(None)
    """Shell command that fills the working folder, with the row on its standard input."""
    tests: str | None = setting(None)
    """Folder that only the verifier can read, at TESTS_DIR."""
    verifier: str | None = setting(None)
    """Shell command that scores the working folder, and writes reward.txt or reward.json to
    REWARD_DIR."""
    score_key: str = setting("reward")
    """Entry of reward.json that is the score, if it has several."""
    timeout_s: float = setting(600.0, above=0)
    """Timeout in seconds for the set-up and for the verifier; a Harbor task has its own."""
    ignore: list[str] = setting([])
    """Settings of Harbor tasks to go without, such as memory_mb, which would else be refused."""
    checked_tasks: int = setting(4, at_least=-1)
    """Number of tasks whose set-up, solution and verifier are tried before step 1; -1 is all."""
