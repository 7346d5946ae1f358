"""The training half of a device's worker: forward passes, updates, checkpoints and export."""

from collections import deque
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path

import torch

from config.errors import first_line
from config.log import log
from config.schema import ACTOR_ROLE, FsdpConfig, PolicyModelConfig
from rollout.batch import Batch
from rollout.tokenizer import Tokenizer
from single_controller.base import Dispatch, register
from single_controller.base.worker import Rendezvous
from workers.batching.prefix_tree import PrefixTree
from workers.checkpoint.export import write_model
from workers.checkpoint.shards import DESCRIPTION, Commit, ShardWriter, restore, state_of
from workers.checkpoint.source import describe_as_classifier, in_layout_of, write_description
from workers.device_worker import DeviceWorker
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.merged_adapters import record_merged_adapters
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import BackwardOrder, Learner, UpdateReport
from workers.optim.loss_scale import LossScale
from workers.optim.optimizer import Optimizer
from workers.optim.teacher import Teacher
from workers.roles import Role, Roles, loaded_roles, trained_roles
from workers.runtime.allocator import reusing_freed_memory
from workers.runtime.offload import Movable, Offloadable, OffloadManager
from workers.weight_link import WeightLink, send
from workers.weight_sync import FrozenActor


class TrainingWorker:
    """The part of a worker that holds this rank's shard of every model, and the optimizers."""

    def __init__(self, host: DeviceWorker, roles: Roles, offload: OffloadManager) -> None:
        self.roles = roles
        self.models: dict[str, ShardedModel] = {}
        self.learners: dict[str, Learner] = {}
        self._host = host
        self._offload = offload
        self._weights: dict[str, Offloadable] = {}
        self._needed_to_train: dict[str, list[Offloadable]] = {}
        self._updates: dict[str, ExitStack] = {}
        """For each model within an update, what keeps it on the device until that ends."""
        self._tokenizers: dict[str, Tokenizer] = {}
        self._links: dict[int, WeightLink] = {}
        self._writer = ShardWriter(list(trained_roles(roles)), host.device.timeout_s)
        for name, role in loaded_roles(roles).items():
            self._load(name, role)
        # The actor's optimizer is added last, so it is the first to be offloaded.
        for name, role in reversed(trained_roles(roles).items()):
            if not role.hosts_adapters:
                self._add_learner(name, role)
        # This comes last, so that what loading has freed goes back to the system.
        if not host.device.is_gpu:
            host.cleanup.enter_context(reusing_freed_memory())

    @property
    def actor(self) -> Learner | FrozenActor:
        """The weights that the engines get, with their version."""
        return self.learners.get(ACTOR_ROLE) or FrozenActor(self.models[ACTOR_ROLE])

    @register(Dispatch.DP_COMPUTE)
    def forward(
        self, micro_batches: list[Batch], name: str, columns: dict[str, str]
    ) -> list[Batch]:
        """Return the rows with new columns. `columns` maps each to the output that it holds."""
        owner = self.roles[name].shares_weights_of or name
        model = self.models[owner]
        as_declared = nullcontext() if owner == name else model.as_reference()
        with self._offload.computing(self._weights[owner]), as_declared:
            return model.infer(micro_batches, columns)

    @register(Dispatch.DP_COMPUTE)
    def forward_backward(
        self, micro_batches: list[Batch], name: str, order: BackwardOrder
    ) -> tuple[list[Batch], int]:
        """Add to the gradient. Return the rows with the new columns, and their packed tokens."""
        if name not in self._updates:
            torch.manual_seed(order.seed + self._host.rank)
            self.begin_update(name)
        trees = [PrefixTree(rows) for rows in micro_batches if len(rows)]
        packed_tokens = sum(tree.length + tree.branch_count for tree in trees)
        with self.on_device(name):  # The engine may have woken since the last call.
            return self.learners[name].forward_backward(micro_batches, order), packed_tokens

    @register(Dispatch.ONE_TO_ALL)
    def optim_step(self, name: str, lr: float, ends_update: bool) -> UpdateReport:
        with self.on_device(name):
            report = self.learners[name].optim_step(lr, ends_update)
        if ends_update:
            self.end_update(name)
        return report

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
        actor, host = self.actor, self._host
        links = {index: link for index, link in self._links.items() if index in replicas}
        return send(
            links,
            actor.model.full_weights(checkpoint_names),
            actor.version,
            bucket_bytes,
            host.device.torch_device,
            host.note_progress,
        )

    @register(Dispatch.ONE_TO_ALL)
    def export(self, name: str, target: Path) -> bool:
        """Write a model as a Hugging Face folder, and return whether that succeeded."""
        try:
            self.write_model(name, target)
        except OSError as error:
            log.warning("warning: %s could not be written: %s", target, error)
            return False
        return True

    def write_model(self, name: str, target: Path) -> None:
        """Write a model as a Hugging Face folder. A failure raises OSError on the first rank."""
        role, model = self.roles[name], self.models[name]
        updates = model.adapter.updates(model.full_adapter()) if model.adapter else None
        weights = model.full_weights(checkpoint_names=False)

        def describe(folder: Path) -> None:
            self._describe(name, folder)
            network, is_4bit = model.module.network, role.model.load_in_4bit
            record_merged_adapters(network, role.folder(), is_4bit, updates, folder)

        try:
            if self._host.rank == 0:
                meta_model = role.meta_model(self._host.device.dtype)
                write_model(in_layout_of(role.folder(), meta_model, weights), describe, target)
        finally:
            # All ranks must go through every tensor, since each is gathered by all.
            deque(weights, maxlen=0)

    @register(Dispatch.ONE_TO_ALL)
    def start_checkpoint(
        self, folder: Path, contents: dict[str, list[str]], commit: Commit
    ) -> None:
        """Copy each role's `contents` to host memory, and write them in the background."""
        states = {name: state_of(self.learners[name], parts) for name, parts in contents.items()}
        adapter = self.models[ACTOR_ROLE].adapter
        adapter_weights = self.models[ACTOR_ROLE].full_adapter()

        def describe(actor_folder: Path) -> None:
            self._describe(ACTOR_ROLE, actor_folder / DESCRIPTION)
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
            with self.on_device(name):
                restore(self.learners[name], folder / name, parts)
            self.learners[name].version = max(self.learners[name].version, weight_version)
            self._host.note_progress()

    def add_training_state(self, name: str, state: Movable) -> None:
        """Add what a model needs on the device to train. It is offloaded as an optimizer is."""
        role = self.roles[name]
        assert isinstance(role.fsdp, FsdpConfig)
        key = f"{role.keys.fsdp}.optimizer_offload"
        offloadable = self._offload.add(state, key, role.fsdp.optimizer_offload)
        self._needed_to_train[name] = [self._weights[name], offloadable]

    def on_device(self, name: str) -> AbstractContextManager[None]:
        """Keep what a model needs to train on the device, within the block."""
        return self._offload.computing(*self._needed_to_train[name])

    def begin_update(self, name: str) -> None:
        """Keep a model on the device until `end_update`, unless it is kept there already."""
        # Offloading would leave the gradients behind, and would move the weights at each step.
        if name not in self._updates:
            self._updates[name] = ExitStack()
            self._updates[name].enter_context(self.on_device(name))

    def end_update(self, name: str) -> None:
        if name in self._updates:
            self._updates.pop(name).close()

    def _load(self, name: str, role: Role) -> None:
        """Load one model, and offload it if it should be, before the next one needs the memory."""
        self.models[name] = model = ShardedModel(role, self._host.device)
        model.module.register_forward_hook(lambda *_: self._host.note_progress(1))
        self._weights[name] = self._offload.add(
            model, f"{role.keys.fsdp}.param_offload", role.fsdp.param_offload
        )

    def _add_learner(self, name: str, role: Role) -> None:
        assert role.training and isinstance(role.fsdp, FsdpConfig)
        model, settings = self.models[name], role.training
        stays_on_host = role.fsdp.offload_policy
        optimizer = Optimizer(model.module, settings.optim, settings.grad_clip, stays_on_host)
        loss_scale = LossScale() if model.device.dtype == torch.float16 else None
        self.learners[name] = learner = Learner(model, optimizer, loss_scale=loss_scale)
        self.add_training_state(name, optimizer)
        for other, guest in self.roles.items():
            if guest.runs_within == name and guest.teaching:
                learner.teacher = Teacher(self.models[other], model, guest.teaching)
                self._needed_to_train[name].append(self._weights[other])

    def _describe(self, name: str, target: Path) -> None:
        """Write the files of a Hugging Face folder other than the weights."""
        role = self.roles[name]
        assert isinstance(role.model, PolicyModelConfig)
        if name not in self._tokenizers:
            self._tokenizers[name] = role.tokenizer()
        write_description(role.model, self._tokenizers[name], self._host.device.dtype, target)
        if role.learns_to_score:
            describe_as_classifier(role.architecture(), self._tokenizers[name], target)
