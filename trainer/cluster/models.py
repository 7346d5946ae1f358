"""All models of a run, by name, with what concerns them together: checkpoints and status."""

from collections.abc import Mapping

from config.errors import UserError
from config.schema import ACTOR_ROLE
from single_controller.base.group import WorkerGroup
from trainer.cluster.micro_batches import MicroBatchPlanner
from trainer.cluster.model import Model
from trainer.cluster.stop_signals import StopSignals
from trainer.cluster.worker_calls import worker_status
from trainer.memory.budgets import MicroBatchLimits
from trainer.storage.checkpoint import Checkpoint
from workers.models.info import ModelInfo
from workers.roles import Roles


class Models(dict[str, Model]):
    """The handles on the models that a worker group has loaded."""

    def __init__(
        self,
        group: WorkerGroup,
        stop: StopSignals,
        roles: Roles,
        infos: Mapping[str, ModelInfo],
        limits: MicroBatchLimits,
    ) -> None:
        self.worker_group = group
        self.stop = stop
        self.roles = roles
        self.planner = MicroBatchPlanner(limits, roles, infos, group.world_size)
        for name, role in roles.items():
            self[name] = Model(name, role, infos[name], group, self.planner)
        self.actor = self[ACTOR_ROLE]

    def __missing__(self, name: str) -> Model:
        raise UserError(f"The algorithm has declared no model {name!r}. Add it in `roles`.")

    @property
    def updates(self) -> int:
        """The number of updates that have begun, of any model."""
        return sum(model.updates for model in self.values())

    def status(self) -> dict[str, float]:
        return worker_status(self.worker_group)

    def finish_checkpoint(self) -> bool:
        """Wait for the checkpoint being written. If it fails, show the cause and return False."""
        is_complete = self.worker_group.finish_checkpoint()[0]
        self.status()
        return is_complete

    def load_checkpoint(self, checkpoint: Checkpoint, actor_weights_only: bool = False) -> None:
        """Load those of each model's stored parts that its `checkpoint.load_contents` asks for."""
        contents: dict[str, list[str]] = {ACTOR_ROLE: ["model"]}
        if not actor_weights_only:
            stored = checkpoint.record.contents
            contents = {
                name: [
                    part for part in stored[name] if part in role.training.checkpoint.load_contents
                ]
                for name, role in self.roles.items()
                if role.training
            }
        contents = {name: parts for name, parts in contents.items() if parts}
        self.actor.version = checkpoint.record.progress.weight_version
        self.worker_group.load_checkpoint(checkpoint.folder, contents, self.actor.version)
