"""The worker: all models of a run, and its engine, on one device."""

import functools
import logging
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from config.schema import FSDP_SECTIONS, Config, UpdateConfig
from rollout.batch import Batch
from rollout.engines.base import Engine
from rollout.models.meta_model import read_architecture
from single_controller.base import Dispatch, register
from workers.checkpoint.export import write_description, write_model
from workers.checkpoint.shards import DESCRIPTION, Commit, ShardWriter, restore, state_of
from workers.generation import EngineWorker
from workers.losses.objectives import Objective, actor_objective, critic_objective, supervised_objective
from workers.losses.teacher import Teacher
from workers.models.adapter_files import ADAPTER_FOLDER
from workers.models.info import ModelInfo
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import POLICY_OUTPUTS, Learner, MiniBatch, Schedule, UpdateReport
from workers.optim.optimizer import Optimizer
from workers.roles import load_roles
from workers.runtime.allocator import reusing_freed_memory
from workers.runtime.offload import Offloadable, OffloadManager

log = logging.getLogger("tandem")


class ColocatedWorker(EngineWorker):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.models: dict[str, ShardedModel] = {}
        self.learners: dict[str, Learner] = {}
        self._weights: dict[str, Offloadable] = {}
        self._optimizers: dict[str, Offloadable] = {}
        self._trace: torch.profiler.profile | None = None

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, name: str | None) -> None:
        self._writer = ShardWriter(self.config.actor_rollout_ref.nccl_timeout)
        super().start_engine(name)
        self.memory = OffloadManager(self.engine, self.device, self.config.rollout.free_cache_engine)

    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, with_critic: bool) -> dict[str, ModelInfo]:
        config = self.config
        for role, model in load_roles(config, self.device, with_critic):
            self._admit(role, model)
        if with_critic:
            self._train("critic", config.critic, critic_objective)
        reinforced = functools.partial(actor_objective, correction=config.correction)
        self._train("actor", config.actor, supervised_objective if config.supervised else reinforced)
        if teacher := self.models.get("teacher"):
            self.learners["actor"].teacher = Teacher(teacher, self.models["actor"], config.actor.self_distillation)
        if not self.device.is_gpu:  # Only now, so that what loading has freed goes back to the system.
            self._cleanup.enter_context(reusing_freed_memory())
        return {role: ModelInfo.of(model) for role, model in self.models.items()}

    @register(Dispatch.DP_COMPUTE)
    def compute_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("actor", micro_batches, POLICY_OUTPUTS)

    @register(Dispatch.DP_COMPUTE)
    def compute_ref_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        if not (adapter := self.models["actor"].adapter):
            return self._infer("ref", micro_batches, ("ref_log_probs",))
        with adapter.switched_off():
            return self._infer("actor", micro_batches, ("ref_log_probs",))

    @register(Dispatch.DP_COMPUTE)
    def compute_values(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("critic", micro_batches, ("values",))

    @register(Dispatch.DP_COMPUTE)
    def compute_rewards(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("reward", micro_batches, ("rewards",))

    @register(Dispatch.DP_COMPUTE)
    def update_actor(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self._training("actor"):
            return self.learners["actor"].update(mini_batches, schedule)

    @register(Dispatch.DP_COMPUTE)
    def update_critic(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self._training("critic"):
            return self.learners["critic"].update(mini_batches, schedule)

    @register(Dispatch.ONE_TO_ALL)
    def export_actor(self, target: Path) -> bool:
        weights = self.models["actor"].full_weights(checkpoint_names=True)
        try:
            if self.rank == 0:
                write_model(weights, self._describe_actor, target)
        except OSError as error:
            log.warning("warning: %s could not be written: %s", target, error)
            return False
        finally:
            deque(weights, maxlen=0)  # Each tensor is gathered by all ranks together.
        return True

    @register(Dispatch.ONE_TO_ALL)
    def start_checkpoint(self, folder: Path, parts: dict[str, list[str]], commit: Commit) -> None:
        states = {role: state_of(self.learners[role], own) for role, own in parts.items()}
        adapter, weights = self.models["actor"].adapter, self.models["actor"].full_adapter()

        def describe(actor_folder: Path) -> None:
            self._describe_actor(actor_folder / DESCRIPTION)
            if adapter:
                adapter.write(weights, actor_folder / ADAPTER_FOLDER)

        self._writer.start(folder, states, describe, commit)

    @register(Dispatch.ONE_TO_ALL)
    def finish_checkpoint(self) -> bool:
        return self._writer.finish(self.note_progress)

    @register(Dispatch.ONE_TO_ALL)
    def load_checkpoint(self, folder: Path, parts: dict[str, list[str]]) -> None:
        for role, own in parts.items():
            with self._training(role):
                restore(self.learners[role], folder / role, own)
            self.note_progress()

    @register(Dispatch.ONE_TO_ALL)
    def start_trace(self) -> None:
        chosen = self.config.actor.profiler
        if chosen.all_ranks or self.rank in (chosen.ranks or [self.rank]):
            self._trace = torch.profiler.profile()
            self._trace.start()

    @register(Dispatch.ONE_TO_ALL)
    def save_trace(self, folder: Path, step: int) -> None:
        if trace := self._trace:
            self._trace = None
            trace.stop()
            folder.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(folder / f"step_{step}_rank_{self.rank}.json.gz"))

    def _ready_engine(self) -> Engine:
        return self.memory.ready_engine(self.learners["actor"])

    def _describe_actor(self, target: Path) -> None:
        architecture = read_architecture(self.folder, self.config.model)
        architecture.dtype = self.device.dtype
        write_description(architecture, self.tokenizer, self.folder, target)

    def _admit(self, role: str, model: ShardedModel) -> None:
        self.models[role], key = model, f"{FSDP_SECTIONS[role]}.param_offload"
        # A teacher's passes come with its student's, so they are no units of their own.
        model.module.register_forward_hook(
            lambda _, __, options, ___: self.note_progress("hidden_states" not in options), with_kwargs=True
        )
        self._weights[role] = self.memory.admit(model, key, self.config.value(key))

    def _train(self, role: str, config: UpdateConfig, objective: Callable[..., Objective]) -> None:
        model, key = self.models[role], f"{FSDP_SECTIONS[role]}.optimizer_offload"
        optimizer = Optimizer(model.module, config.optim, config.grad_clip, self.config.fsdp_of(role).offload_policy)
        self.learners[role] = Learner(model, optimizer, functools.partial(objective, config=config))
        self._optimizers[role] = self.memory.admit(optimizer, key, self.config.value(key))

    def _training(self, role: str) -> AbstractContextManager[None]:
        teacher = [self._weights["teacher"]] if self.learners[role].teacher else []
        return self.memory.computing(self._weights[role], self._optimizers[role], *teacher)

    def _infer(self, role: str, micro_batches: list[Batch], names: tuple[str, ...]) -> list[Batch]:
        with self.memory.computing(self._weights[role]):
            return [rows.without_images() for rows in self.models[role].infer(micro_batches, names)]
