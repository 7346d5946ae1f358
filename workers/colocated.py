"""The worker: actor, reference, critic and engine on one device."""

import functools
import logging
from collections import deque
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from config.schema import ACTOR, MODEL, REF, Config, UpdateConfig
from rollout.batch import Batch, objects
from rollout.builtin_engine import BuiltinEngine
from rollout.engine import Engine, Sampling
from rollout.episodes import Episode, run_episodes
from rollout.model_files import model_folder
from rollout.skeleton import build_skeleton, read_architecture
from rollout.tokenizer import Tokenizer
from rollout.vllm_arguments import vllm_arguments
from single_controller.base import Dispatch, Worker, register
from workers.allocator import reuse_freed_memory
from workers.device import Device, require_device
from workers.export import write_model
from workers.facts import ModelFacts
from workers.memory import MemoryKeeper, Tenant
from workers.objectives import Objective, actor_objective, critic_objective
from workers.optimizer import Optimizer
from workers.sharded_model import ShardedModel
from workers.update import POLICY_OUTPUTS, Learner, MiniBatch, Schedule, UpdateReport


class Notices(logging.Handler):
    """Keeps Tandem's warnings for the driver to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []
        logging.getLogger("tandem").addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


class ColocatedWorker(Worker):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.models: dict[str, ShardedModel] = {}
        self.learners: dict[str, Learner] = {}
        self._weights: dict[str, Tenant] = {}
        self._optimizers: dict[str, Tenant] = {}
        self._notices = Notices()
        self._trace: torch.profiler.profile | None = None
        transformers.logging.disable_progress_bar()

    @register(Dispatch.ONE_TO_ALL)
    def load_plugins(self, load: Callable[[], None]) -> None:
        load()

    @register(Dispatch.ONE_TO_ALL)
    def connect(self) -> str:
        """Returns the precision of computation."""
        trainer = self.config.trainer
        require_device(trainer.device)
        self.init_process_group(trainer.device, self.config.actor_rollout_ref.nccl_timeout)
        self.device = Device.of_this_rank(trainer.device, trainer.precision)
        return str(self.device.dtype).removeprefix("torch.")

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, name: str) -> None:
        """First, while the device is empty: vLLM sizes its cache by what is free."""
        self.folder = model_folder(self.config.model.path, f"{MODEL}.path")
        self.tokenizer = Tokenizer(self.folder, self.config.model)
        self.memory = MemoryKeeper(self.build_engine(name), self.device, self.config.rollout.free_cache_engine)

    def build_engine(self, name: str) -> Engine:
        config, device = self.config, self.device
        architecture = read_architecture(self.folder, config.model)
        if name == "hf":
            skeleton = build_skeleton(architecture, device.dtype, config.model.trust_remote_code)
            return BuiltinEngine(skeleton, device.torch_device, config.rollout.max_num_seqs)
        from rollout.vllm_engine import VllmEngine

        replica = self.rank // config.rollout.tensor_model_parallel_size
        return VllmEngine(vllm_arguments(config, self.folder, architecture, device.dtype, replica), device.torch_device)

    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, with_critic: bool) -> dict[str, ModelFacts]:
        config = self.config
        policy = functools.partial(
            ShardedModel.policy, self.folder, config.model, self.device, config.rollout.temperature
        )
        actor, ref, critic = config.actor.fsdp_config, config.ref.fsdp_config, config.critic.fsdp
        self._admit("actor", policy(actor.reshard_after_forward), f"{ACTOR}.fsdp_config", actor.param_offload)
        if config.needs_reference and not config.trainer.val_only:
            self._admit("ref", policy(ref.reshard_after_forward, frozen=True), f"{REF}.fsdp_config", ref.param_offload)
        if with_critic:
            folder = model_folder(config.critic.model.path, "critic.model.path")
            model = ShardedModel.critic(folder, config.critic.model, self.device, critic.reshard_after_forward)
            self._admit("critic", model, "critic.fsdp", critic.param_offload)
            self._train("critic", config.critic, critic_objective, "critic.fsdp", critic.optimizer_offload)
        objective = functools.partial(actor_objective, correction=config.correction)
        self._train("actor", config.actor, objective, f"{ACTOR}.fsdp_config", actor.optimizer_offload)
        if not self.device.is_gpu:  # Only now, so that what loading has freed goes back to the system.
            reuse_freed_memory()
        return {role: ModelFacts.of(model) for role, model in self.models.items()}

    @register(Dispatch.ONE_TO_ALL)
    def sync_weights(self) -> None:
        self.memory.ready_engine(self.learners["actor"])

    @register(Dispatch.DP_COMPUTE)
    def generate(self, episodes: list[Episode], sampling: Sampling, stream: str) -> Batch | None:
        """The ranks of a replica get the same episodes, and only the first of them answers."""
        batch = run_episodes(self.memory.ready_engine(self.learners["actor"]), episodes, sampling, stream)
        if self.rank % self.config.rollout.tensor_model_parallel_size:
            return None
        return batch.with_columns(texts=objects(self.tokenizer.decode(batch.split(batch.token_ids))))

    @register(Dispatch.DP_COMPUTE)
    def compute_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("actor", micro_batches, POLICY_OUTPUTS)

    @register(Dispatch.DP_COMPUTE)
    def compute_ref_log_probs(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("ref", micro_batches, ("ref_log_probs",))

    @register(Dispatch.DP_COMPUTE)
    def compute_values(self, micro_batches: list[Batch]) -> list[Batch]:
        return self._infer("critic", micro_batches, ("values",))

    @register(Dispatch.DP_COMPUTE)
    def update_actor(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self.memory.computing(self._weights["actor"], self._optimizers["actor"]):
            return self.learners["actor"].update(mini_batches, schedule)

    @register(Dispatch.DP_COMPUTE)
    def update_critic(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        with self.memory.computing(self._weights["critic"], self._optimizers["critic"]):
            return self.learners["critic"].update(mini_batches, schedule)

    @register(Dispatch.ONE_TO_ALL)
    def export_actor(self, target: Path) -> None:
        weights = self.models["actor"].whole_weights(checkpoint_names=True)
        if self.rank:
            deque(weights, maxlen=0)  # Each tensor is gathered by all ranks together.
            return
        architecture = read_architecture(self.folder, self.config.model)
        architecture.dtype = self.device.dtype
        write_model(weights, architecture, self.tokenizer, self.folder, target)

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

    @register(Dispatch.ONE_TO_ALL)
    def status(self) -> tuple[dict[str, float], list[str]]:
        """Memory metrics, and the warnings since the last call."""
        lines, self._notices.lines = self._notices.lines, []
        return self.device.memory_metrics(), lines

    def _admit(self, role: str, model: ShardedModel, section: str, offload: bool | None) -> None:
        self.models[role] = model
        self._weights[role] = self.memory.admit(model, f"{section}.param_offload", offload)

    def _train(
        self, role: str, config: UpdateConfig, objective: Callable[..., Objective], section: str, offload: bool | None
    ) -> None:
        model = self.models[role]
        optimizer = Optimizer(model.module, config.optim, config.grad_clip)
        self.learners[role] = Learner(model, optimizer, functools.partial(objective, config=config))
        self._optimizers[role] = self.memory.admit(optimizer, f"{section}.optimizer_offload", offload)

    def _infer(self, role: str, micro_batches: list[Batch], names: tuple[str, ...]) -> list[Batch]:
        with self.memory.computing(self._weights[role]):
            return self.models[role].infer(micro_batches, names)
