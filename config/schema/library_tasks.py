"""Tasks that another library gives by name, and the settings for an environment of verifiers."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from config.schema.fields import setting
from config.schema.keys import ROLLOUT

VERIFIERS, GYM = "verifiers", "reasoning-gym"
NAME_KEY = f"{ROLLOUT}.agent.verifiers.name"
_ENTRY = re.compile(rf"({VERIFIERS}|{GYM}):(.*?)(?:@(train|test|all))?", re.DOTALL)


class LibraryTasks(NamedTuple):
    """An entry of the data files such as `verifiers:my-tasks` or `reasoning-gym:chain_sum@test`."""

    library: str
    name: str
    split: str | None

    @staticmethod
    def of(entry: str) -> "LibraryTasks | None":
        match = _ENTRY.fullmatch(entry)
        return LibraryTasks(*match.groups()) if match else None


def verifiers_name(entry: str) -> str | None:
    """Return the environment that an entry of the data files names, if it is one of verifiers."""
    tasks = LibraryTasks.of(entry)
    return tasks.name if tasks and tasks.library == VERIFIERS else None


@dataclass(frozen=True)
class VerifiersConfig:
    """An environment of the library verifiers, which the data files name as verifiers:NAME."""

    env: dict[str, Any] = setting({})
    """The environment's own options, as the library's --env.* takes them, such as taskset.split
    or agent.max_turns."""
    val_taskset: dict[str, Any] = setting({})
    """Taskset options that give the validation tasks, such as split: test; empty holds out some
    of the training tasks."""
    python: str | None = setting(None)
    """Python that has verifiers and the environment; null is that of the folder verifiers inside
    Tandem's virtual environment, or else Tandem's own."""
    name: str | None = None
    """It is no setting: the data files give it."""

    @property
    def local_path(self) -> Path | None:
        """The environment's file or folder, unless its name is that of an installed package."""
        path = Path(self.name or "").expanduser()
        is_path = "/" in (self.name or "") or path.suffix == ".py"
        return path.resolve() if is_path and path.exists() else None

    @property
    def short_name(self) -> str:
        """The name without its folder, owner or version, by which the library finds it."""
        if local := self.local_path:
            return local.stem
        return (self.name or "").rpartition("/")[2].partition("@")[0]
