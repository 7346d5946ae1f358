"""The part of a worker that serves a session's policies: the whole actor, or adapters on it.

No call raises for a bad loss, value or folder, since that would end the worker group. It returns
why it has failed, and every rank gives the same answer.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from config.errors import UserError, first_line
from config.schema import ACTOR_ROLE
from rollout.batch import Batch
from single_controller.base import Dispatch, register
from single_controller.base.errors import is_out_of_memory
from tandem_internal.session_values import Adam, NewAdapter
from workers.checkpoint import policy_files
from workers.device_worker import DeviceWorker
from workers.models.hosted_adapter import AdaptableLayers, AdapterShape
from workers.models.token_model import PolicyModel
from workers.optim.adapter_learner import AdapterLearner
from workers.optim.guarded_loss import GuardedLoss
from workers.optim.learner import BackwardOrder, Learner, UpdateReport
from workers.optim.parked_gradient import ParkedGradient
from workers.runtime.offload import HOST
from workers.training import TrainingWorker

Key = int | None
"""The number of an adapter, or None for the actor without any."""


class FailedCall(NamedTuple):
    """A worker's answer in place of a result."""

    reason: str


class ActiveAdapter:
    """The adapter that has computed last, which is the only one on the device."""

    def __init__(self) -> None:
        self.learner: AdapterLearner | None = None

    def change_to(self, learner: AdapterLearner) -> None:
        if learner is not self.learner:
            self.move_to(HOST)
            self.learner = learner

    def move_to(self, device: torch.device) -> None:
        if self.learner:
            self.learner.move_to(device)


class PolicyWorker:
    """The passes, optimizer steps and files of each policy, on this rank."""

    def __init__(self, host: DeviceWorker, training: TrainingWorker) -> None:
        self.adapters: dict[int, AdapterLearner] = {}
        self._device = host.device
        self._training = training
        self._role, self._actor = training.roles[ACTOR_ROLE], training.models[ACTOR_ROLE]
        self._active = ActiveAdapter()
        self._whole_gradient: Literal["on_device"] | ParkedGradient | None = None
        """Where the whole actor's gradient is, from a pass until the step."""
        if self._role.hosts_adapters:
            training.add_training_state(ACTOR_ROLE, self._active)

    @functools.cached_property
    def _layers(self) -> AdaptableLayers:
        return AdaptableLayers(self._role)

    @register(Dispatch.DP_COMPUTE)
    def policy_forward(
        self, micro_batches: list[Batch], key: Key, columns: dict[str, str], top_k: int
    ) -> list[Batch]:
        module = self._actor.module
        assert isinstance(module, PolicyModel)
        module.top_k = top_k
        with self._applying(key):
            answers = self._training.forward(micro_batches, ACTOR_ROLE, columns)
        module.top_k = self._role.top_k
        return answers

    @register(Dispatch.DP_COMPUTE)
    def policy_forward_backward(
        self, micro_batches: list[Batch], key: Key, order: BackwardOrder
    ) -> list[Batch] | FailedCall:
        """Add to the gradient. Return the rows with the new columns."""
        learner, loss = self._learner(key), GuardedLoss(order.loss)
        torch.manual_seed(order.seed + dist.get_rank())
        if key is None:
            self._hold_whole_gradient()
        with self._applying(key):
            answers = learner.forward_backward(micro_batches, replace(order, loss=loss))
        return _first_of_any_rank(loss.failure) or answers

    @register(Dispatch.ONE_TO_ALL)
    def policy_step(self, key: Key, adam: Adam) -> UpdateReport:
        learner = self._learner(key)
        learner.optimizer.configure(adam)
        if key is None:
            self._hold_whole_gradient()
        with self._applying(key):
            report = learner.optim_step(adam.lr, ends_update=True)
        # The search for a scale at which the gradient is finite has left it far too low.
        if learner.loss_scale and report.fault:
            learner.loss_scale.reset()
        self.drop_gradient(key)
        return report

    @register(Dispatch.ONE_TO_ALL)
    def drop_gradient(self, key: Key) -> None:
        self._learner(key).drop_gradient()
        if key is None:
            self._whole_gradient = None
            self._training.end_update(ACTOR_ROLE)

    @register(Dispatch.ONE_TO_ALL)
    def create_adapter(self, key: int, shape: NewAdapter) -> None:
        adapter = self._layers.new(shape, self._device.dtype)
        self.adapters[key] = AdapterLearner(self._actor, adapter)

    @register(Dispatch.ONE_TO_ALL)
    def remove_adapter(self, key: int) -> None:
        if self.adapters.pop(key) is self._active.learner:
            self._active.learner = None

    @register(Dispatch.ONE_TO_ALL)
    def save_adapter(self, key: int, folder: Path, with_optimizer: bool) -> FailedCall | None:
        """Write an adapter from wherever it is, so that the engine can stay awake."""
        learner = self.adapters[key]

        def write() -> None:
            if dist.get_rank() == 0:
                learner.adapter.write(folder, self._role.model.load_in_4bit)
                if with_optimizer:
                    policy_files.write_adapter_optimizer(learner, folder)

        return _attempt(write, "It cannot be written")

    @register(Dispatch.ONE_TO_ALL)
    def load_adapter(
        self, key: int, folder: Path, with_optimizer: bool
    ) -> AdapterShape | FailedCall:
        """Read an adapter into host memory, under a new key."""

        def read() -> None:
            self.adapters[key] = AdapterLearner(self._actor, self._layers.read(folder))
            if with_optimizer:
                policy_files.read_adapter_optimizer(self.adapters[key], folder)

        if failure := _attempt(read, f"{folder} is damaged"):
            self.adapters.pop(key, None)
            return failure
        return self._layers.shape_of(self.adapters[key].adapter)

    @register(Dispatch.ONE_TO_ALL)
    def save_model(self, folder: Path, with_optimizer: bool) -> FailedCall | None:
        export = functools.partial(self._training.write_model, ACTOR_ROLE, folder)
        shards = functools.partial(policy_files.write_shards, self._learner(None), folder)
        failure = _attempt(export, "It cannot be written")
        return failure or (_attempt(shards, "It cannot be written") if with_optimizer else None)

    @register(Dispatch.ONE_TO_ALL)
    def load_model(self, folder: Path, with_optimizer: bool) -> FailedCall | None:
        """Load the whole actor. After a failure it is as before."""
        learner = self._learner(None)
        version = learner.version
        read = functools.partial(
            policy_files.read_model, learner, self._role, folder, with_optimizer
        )
        with self._training.on_device(ACTOR_ROLE):
            before = policy_files.Backup(learner)
            failure = _attempt(read, f"{folder} is damaged")
            if not failure and (name := learner.non_finite_weight()):
                failure = FailedCall(
                    f"In {folder}, {name} is NaN, infinite or huge. Use another one."
                )
            if failure:
                before.put_back()
        learner.version = version if failure else version + 1
        return failure

    def make_room_for_engine(self) -> None:
        """Let the whole actor be offloaded before its step. The memory plan counts on that."""
        if self._whole_gradient == "on_device":
            self._whole_gradient = ParkedGradient(self._actor.module)
            self._training.end_update(ACTOR_ROLE)

    def _hold_whole_gradient(self) -> None:
        """Keep the whole actor on the device with its gradient, until the step or the engine."""
        self._training.begin_update(ACTOR_ROLE)
        if isinstance(self._whole_gradient, ParkedGradient):
            self._whole_gradient.put_back()
        self._whole_gradient = "on_device"

    def _learner(self, key: Key) -> Learner:
        return self._training.learners[ACTOR_ROLE] if key is None else self.adapters[key]

    @contextmanager
    def _applying(self, key: Key) -> Iterator[None]:
        """Have the adapter, if it is one, on the device and applied to the actor."""
        if key is None:
            yield
            return
        # This comes first, or the last adapter would be brought back only to leave again.
        self._active.change_to(self.adapters[key])
        with self._training.on_device(ACTOR_ROLE):
            self._active.move_to(self._device.torch_device)
            with self.adapters[key].adapter.applied_to(self._actor.module.network):
                yield


def _attempt(action: Callable[[], object], otherwise: str) -> FailedCall | None:
    """Run an action on files, and return why it has failed on any rank.

    `otherwise` begins the reason for any error but a `UserError`.
    """
    reason = None
    try:
        action()
    except UserError as error:
        reason = str(error)
    except Exception as error:  # What is wrong in a file can surface as any exception.
        if is_out_of_memory(error):
            raise
        reason = f"{otherwise} ({first_line(error)})."
    return _first_of_any_rank(reason)


def _first_of_any_rank(reason: str | None) -> FailedCall | None:
    reasons = [reason] * dist.get_world_size()
    if len(reasons) > 1:
        dist.all_gather_object(reasons, reason)
    return next((FailedCall(one) for one in reasons if one), None)
