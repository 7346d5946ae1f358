"""All that a checkpoint keeps of the driver."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollout.batch import Batch
from trainer.storage.budget_file import BudgetState, write_budget
from trainer.storage.buffer_file import write_buffer
from trainer.storage.checkpoint import Progress


@dataclass(frozen=True)
class Snapshot:
    """The state between two steps, from which a resumed run goes on."""

    progress: Progress = field(default_factory=Progress)
    episodes: list[Batch] = field(default_factory=list)
    """What the groups of the backlog have generated so far."""
    budget: BudgetState | None = None
    environments: dict[str, "Snapshot"] = field(default_factory=dict)
    """In a run of several environments, the snapshot of each that trains."""

    @staticmethod
    def of(
        step: int, episodes: list[Batch], budget: BudgetState | None = None, **progress: Any
    ) -> "Snapshot":
        """Return a source's snapshot. The other keywords are fields of `Progress`."""
        return Snapshot(Progress(step, **progress), episodes, budget)

    @property
    def step(self) -> int:
        return self.progress.step

    def write(self, folder: Path) -> None:
        """Write the parts that have files of their own. The progress is part of the record."""
        write_buffer(self.episodes, folder)
        write_budget(self.budget, folder)
        for name, own in self.environments.items():
            own.write(folder_of(name, folder))


def folder_of(environment: str, checkpoint: Path) -> Path:
    """Return where a checkpoint has an environment's files. A run of one has them at its top."""
    return checkpoint / "environments" / environment if environment else checkpoint
