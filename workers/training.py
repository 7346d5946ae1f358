"""The training half of a device's worker: forward passes, updates, checkpoints and export."""

import functools
from collections import deque
from contextlib import AbstractContextManager
from pathlib import Path

from config.errors import first_line
from config.log import log
from config.schema import FsdpConfig, PolicyModelConfig
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from single_controller.base import Dispatch, register
from single_controller.base.worker import Rendezvous
from workers.checkpoint.export import write_model
from workers.checkpoint.shards import DESCRIPTION, Commit, ShardWriter, restore, state_of
from workers.checkpoint.source import in_layout_of, write_description
from workers.device_worker import DeviceWorker
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import POLICY_COLUMNS, Learner, MiniBatch, Schedule, UpdateReport
from workers.optim.optimizer import Optimizer
from workers.optim.teacher import Teacher
from workers.roles import Role, Roles, loaded_roles, trained_roles
from workers.runtime.allocator import reusing_freed_memory
from workers.runtime.offload import Offloadable, OffloadManager
from workers.weight_link import WeightLink, send


class TrainingWorker:
    """The part of a worker that holds this rank's shard of every model, and the optimizers."""

    def __init__(self, host: DeviceWorker, roles: Roles, offload: OffloadManager) -> None:
        self.roles = roles
        self.models: dict[str, ShardedModel] = {}
        self.learners: dict[str, Learner] = {}
        self._host = host
        self._offload = offload
        self._weights: dict[str, Offloadable] = {}
        self._optimizers: dict[str, Offloadable] = {}
        self._links: dict[int, WeightLink] = {}
        self._writer = ShardWriter(list(trained_roles(roles)), host.device.timeout_s)
        for name, role in loaded_roles(roles).items():
            self._load(name, role)
        # The actor's optimizer is added last, so it is the first to be offloaded.
        for name, role in reversed(trained_roles(roles).items()):
            self._add_learner(name, role)
        # This comes last, so that what loading has freed goes back to the system.
        if not host.device.is_gpu:
            host.cleanup.enter_context(reusing_freed_memory())

    @register(Dispatch.DP_COMPUTE)
    def compute_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        answers = self._infer("actor", micro_batches, POLICY_COLUMNS)
        return (
            answers
            if self.models["actor"].records_choices
            else [rows.only(*POLICY_COLUMNS) for rows in answers]
        )

    @register(Dispatch.DP_COMPUTE)
    def compute_ref_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        """Return the rows with their `ref_log_probs`.

        Under LoRA, the reference shares the actor's base weights.
        """
        columns = {"ref_log_probs": "log_probs"}
        if (actor := self.models["actor"]).adapter:
            with self._offload.computing(self._weights["actor"]), actor.as_reference():
                return _answers(actor.infer(micro_batches, columns))
        return self._infer("ref", micro_batches, columns)

    @register(Dispatch.DP_COMPUTE)
    def compute_values(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("critic", micro_batches, {"values": "values"})

    @register(Dispatch.DP_COMPUTE)
    def compute_rewards(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("reward", micro_batches, {"rewards": "values"})

    @register(Dispatch.DP_COMPUTE)
    def update_actor(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self._on_device("actor"):
            return self.learners["actor"].update(mini_batches, schedule)

    @register(Dispatch.DP_COMPUTE)
    def update_critic(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self._on_device("critic"):
            return self.learners["critic"].update(mini_batches, schedule)

    @register(Dispatch.DP_COMPUTE)
    def connect_to_replicas(
        self, replicas: dict[int, Rendezvous], timeout_s: float
    ) -> dict[int, str]:
        """Open a link to each replica that this rank serves, in place of any earlier one.

        Return why any failed.
        """
        failures = {}
        for index, rendezvous in replicas.items():
            if earlier := self._links.pop(index, None):
                earlier.close()
            try:
                self._links[index] = WeightLink(
                    rendezvous, 0, self._host.device.torch_device, timeout_s
                )
            except RuntimeError as error:
                failures[index] = first_line(error)
            self._host.note_progress()
        return failures

    @register(Dispatch.ONE_TO_ALL)
    def send_weights(
        self, replicas: list[int], checkpoint_names: bool, bucket_bytes: int
    ) -> dict[int, str]:
        """Gather the actor's weights on all ranks, and send them to these replicas.

        Return why any did not get them.
        """
        actor, host = self.learners["actor"], self._host
        links = {index: link for index, link in self._links.items() if index in replicas}
        weights = actor.model.full_weights(checkpoint_names)
        return send(
            links,
            weights,
            actor.version,
            bucket_bytes,
            host.device.torch_device,
            host.note_progress,
        )

    @register(Dispatch.ONE_TO_ALL)
    def export_actor(self, target: Path) -> bool:
        """Write the actor as a Hugging Face folder, and return whether that succeeded."""
        role = self.roles["actor"]
        weights = self.models["actor"].full_weights(checkpoint_names=False)
        try:
            if self._host.rank == 0:
                meta_model = role.meta_model(self._host.device.dtype)
                write_model(
                    in_layout_of(role.folder(), meta_model, weights), self._describe_actor, target
                )
        except OSError as error:
            log.warning("warning: %s could not be written: %s", target, error)
            return False
        finally:
            # All ranks must go through every tensor, since each is gathered by all.
            deque(weights, maxlen=0)
        return True

    @register(Dispatch.ONE_TO_ALL)
    def start_checkpoint(
        self, folder: Path, contents: dict[str, list[str]], commit: Commit
    ) -> None:
        """Copy each role's `contents` to host memory, and write them in the background."""
        states = {name: state_of(self.learners[name], parts) for name, parts in contents.items()}
        adapter, adapter_weights = self.models["actor"].adapter, self.models["actor"].full_adapter()

        def describe(actor_folder: Path) -> None:
            self._describe_actor(actor_folder / DESCRIPTION)
            if adapter:
                adapter.write(adapter_weights, actor_folder / ADAPTER_FOLDER)

        self._writer.start(folder, states, describe, commit)

    @register(Dispatch.ONE_TO_ALL)
    def finish_checkpoint(self) -> bool:
        return self._writer.finish(self._host.note_progress)

    @register(Dispatch.ONE_TO_ALL)
    def load_checkpoint(
        self, folder: Path, contents: dict[str, list[str]], weight_version: int
    ) -> None:
        for name, parts in contents.items():
            with self._on_device(name):
                restore(self.learners[name], folder / name, parts)
            self.learners[name].version = max(self.learners[name].version, weight_version)
            self._host.note_progress()

    def _load(self, name: str, role: Role) -> None:
        """Load one model, and offload it if it should be, before the next one needs the memory."""
        self.models[name] = model = ShardedModel(role, self._host.device)
        model.module.register_forward_hook(lambda *_: self._host.note_progress(1))
        self._weights[name] = self._offload.add(
            model, f"{role.keys.fsdp}.param_offload", role.fsdp.param_offload
        )

    def _add_learner(self, name: str, role: Role) -> None:
        assert role.training and isinstance(role.fsdp, FsdpConfig)
        model = self.models[name]
        settings = role.training.settings
        distillation = role.training.distillation
        optimizer = Optimizer(
            model.module, settings.optim, settings.grad_clip, role.fsdp.offload_policy
        )
        teacher = Teacher(self.models["teacher"], model, distillation) if distillation else None
        self.learners[name] = Learner(model, optimizer, role.training.objective, teacher)
        key = f"{role.keys.fsdp}.optimizer_offload"
        self._optimizers[name] = self._offload.add(optimizer, key, role.fsdp.optimizer_offload)

    def _on_device(self, name: str) -> AbstractContextManager[None]:
        """Keep all that an update of this role needs on the device."""
        teacher = [self._weights["teacher"]] if self.learners[name].teacher else []
        return self._offload.computing(self._weights[name], self._optimizers[name], *teacher)

    def _infer(self, name: str, micro_batches: list[Batch], columns: dict[str, str]) -> list[Batch]:
        with self._offload.computing(self._weights[name]):
            return _answers(self.models[name].infer(micro_batches, columns))

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return self.roles["actor"].tokenizer()

    def _describe_actor(self, target: Path) -> None:
        model = self.roles["actor"].model
        assert isinstance(model, PolicyModelConfig)
        write_description(model, self._tokenizer, self._host.device.dtype, target)


def _answers(micro_batches: list[Batch]) -> list[Batch]:
    """Return the rows without their large inputs, which the driver still has."""
    return [rows.without_images().without_kept_sets() for rows in micro_batches]
