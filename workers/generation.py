"""The generation half of a device's worker: an engine, and the agents that drive it."""

import functools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from config.schema import MODEL
from rollout.engines.adapters import AdaptableEngine, EngineWithAdapters
from rollout.engines.base import Engine, Sampling
from rollout.engines.builtin.engine import PREFIX_CACHE_BYTES, BuiltinEngine, Limits
from rollout.engines.grammars import Grammars
from rollout.engines.memory import adapter_bytes, numbers_per_rank
from rollout.engines.resumable import RequestChanges
from rollout.engines.settings import EngineSettings
from rollout.engines.vllm.arguments import vllm_arguments
from rollout.engines.vllm.lora_support import lora_arguments
from rollout.environments.service.client import AgentService, ServiceSettings
from rollout.environments.service.requests import EnvironmentRequests
from rollout.episodes import RequestSource
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture
from rollout.models.specs import vllm_spec_of
from rollout.replica import ReplicaRollout, Slice, SliceResult
from rollout.tokenizer import Tokenizer
from single_controller.base import Dispatch, register
from single_controller.base.worker import Rendezvous
from workers.device_worker import DeviceWorker
from workers.models.snapshots import SnapshotReader
from workers.runtime.offload import OffloadManager
from workers.weight_link import WeightLink
from workers.weight_sync import FileWeightSync, RemoteWeightSync, WeightSync

# The built-in engine may use this fraction of a CPU worker's memory. The models stay in that memory
# while it runs.
CPU_MEMORY_FRACTION = 0.25


class GenerationWorker:
    """The part of a worker that samples responses.

    The ranks of a tensor-parallel engine form one replica.
    """

    def __init__(
        self, host: DeviceWorker, settings: EngineSettings, offload: OffloadManager
    ) -> None:
        replica_size = settings.rollout.tensor_model_parallel_size
        self._host = host
        self._folder = model_folder(settings.model.path, f"{MODEL}.path")
        self._offload = offload
        self._keeps_kv_cache = settings.keeps_kv_cache
        self._tokenizer = Tokenizer(self._folder, settings.model)
        self._replica_group = host.device.subgroup(replica_size, "gloo")
        self._leads_replica = host.rank % replica_size == 0
        self._agents: dict[str, AgentService] = {}
        """The service of each environment that has an agent."""
        self._rollouts: dict[tuple[Sampling, str], ReplicaRollout] = {}
        self.weight_sync: WeightSync = FileWeightSync(self._folder, settings.model, host.device)
        self.engine = build_engine(host, settings, self._tokenizer)
        offload.add_engine(self.engine, settings.sleeps, before_sleep=self._pause)

    @register(Dispatch.ONE_TO_ALL)
    def start_agents(self, settings: ServiceSettings, environment: str) -> None:
        if self._leads_replica:
            self._agents[environment] = AgentService.start(settings, self._folder)
            self._rollouts.clear()
            self._host.cleanup.callback(self._agents[environment].close)

    @register(Dispatch.ONE_TO_ALL)
    def connect_to_trainer(self, rendezvous: Rendezvous, timeout_s: float) -> None:
        """Take the weights from a trainer on other devices from now on.

        Its `connect_to_replicas` must run too.
        """
        rank = 1 + self._host.rank  # The trainer is the link's rank 0.
        link = WeightLink(rendezvous, rank, self._host.device.torch_device, timeout_s)
        self.weight_sync = RemoteWeightSync(link)

    @register(Dispatch.ONE_TO_ALL)
    def sync_weights(self) -> None:
        """Wake the engine and give it the newest weights.

        It stays awake until a model next computes.
        """
        with self._offload.waking_engine():
            if self.weight_sync.is_current(self.engine):
                # A cached prefix rounds differently, and a resumed run would not have it.
                self.engine.clear_prefix_cache()
            else:
                for rollout in self._rollouts.values():
                    rollout.requests.hold()
                self.weight_sync.update_weights(self.engine)

    @register(Dispatch.DP_COMPUTE)
    def generate(self, order: Slice) -> SliceResult | None:
        """Run a slice of one rollout, and keep all others paused.

        Only the first rank of a replica has a result.
        """
        key = order.sampling, order.stream
        if key not in self._rollouts:
            source, decode = self._request_source(*key), self._tokenizer.backend.decode
            self._rollouts[key] = ReplicaRollout(
                self.engine, source, self._broadcast, decode, self._keeps_kv_cache
            )
        self._pause(but=self._rollouts[key])
        return self._rollouts[key].run(order, self._host.note_progress)

    def _pause(self, but: ReplicaRollout | None = None) -> None:
        for rollout in self._rollouts.values():
            if rollout is not but:
                rollout.requests.pause()

    def _request_source(self, sampling: Sampling, stream: str) -> RequestSource | None:
        if not self._leads_replica:
            return None
        return EnvironmentRequests(self._agents, sampling, stream, self._tokenizer)

    def _broadcast(self, changes: RequestChanges | None) -> RequestChanges | None:
        """Give every rank of the replica the first rank's changes.

        Most steps have none, and send one integer.
        """
        if self._replica_group is None:
            return changes
        flag = torch.tensor(-1 if changes is None else int(bool(changes)))
        dist.broadcast(flag, group=self._replica_group, group_src=0)
        if flag <= 0:
            return None if flag < 0 else RequestChanges([], [])
        message = [changes]
        dist.broadcast_object_list(message, group=self._replica_group, group_src=0)
        return message[0]


def build_engine(host: DeviceWorker, settings: EngineSettings, tokenizer: Tokenizer) -> Engine:
    """Start the engine that the settings name. It is awake, and has no weights yet."""
    architecture = read_architecture(tokenizer.folder, settings.model, settings.context_length)
    grammars = Grammars(tokenizer, architecture.get_text_config().vocab_size)
    if settings.name == "hf":
        engine = _builtin_engine(host, settings, architecture, grammars)
    else:
        engine = _vllm_engine(host, settings, architecture, grammars, tokenizer.folder)
    if not (limits := settings.adapters):
        return engine
    reader = SnapshotReader(_meta_model(host, settings, architecture), limits.max_rank)
    replica = host.device.subgroup(settings.rollout.tensor_model_parallel_size, "gloo")
    first_error = functools.partial(_first_error, replica)
    return EngineWithAdapters(engine, limits.most_at_once, reader.read, first_error)


def _builtin_engine(
    host: DeviceWorker, settings: EngineSettings, architecture: Any, grammars: Grammars
) -> AdaptableEngine:
    device, rollout = host.device, settings.rollout
    meta_model = _meta_model(host, settings, architecture)
    budget = CPU_MEMORY_FRACTION * device.capacity
    if device.is_gpu:
        weights = sum(parameter.nbytes for parameter in meta_model.parameters())
        if settings.adapters:
            per_rank = numbers_per_rank(meta_model)
            weights += adapter_bytes(per_rank, settings.adapters, device.dtype.itemsize)
        budget = settings.gpu_memory_utilization * device.capacity - weights
    limits = Limits(
        rollout.max_num_seqs,
        rollout.max_num_batched_tokens,
        budget,
        prefix_cache_bytes=PREFIX_CACHE_BYTES if rollout.enable_prefix_caching else 0,
        mixes_samplings=settings.adapters is not None,
    )
    return BuiltinEngine(
        meta_model, device.torch_device, limits, settings.records_experts, grammars
    )


def _vllm_engine(
    host: DeviceWorker,
    settings: EngineSettings,
    architecture: Any,
    grammars: Grammars,
    folder: Path,
) -> AdaptableEngine:
    from rollout.engines.vllm.engine import VllmEngine, leave_process_groups

    device = host.device
    arguments = vllm_arguments(
        settings, folder, architecture, device.dtype, host.rank, host.world_size
    )
    if settings.adapters:
        arguments |= lora_arguments(settings.adapters, _meta_model(host, settings, architecture))
    host.cleanup.callback(leave_process_groups)
    spec = vllm_spec_of(architecture, settings.has_images)
    engine = VllmEngine(arguments, spec, device.torch_device, grammars)
    host.cleanup.callback(engine.close)
    return engine


def _meta_model(host: DeviceWorker, settings: EngineSettings, architecture: Any) -> Any:
    return build_meta_model(architecture, host.device.dtype, settings.model.trust_remote_code)


def _first_error(replica: dist.ProcessGroup | None, own_error: str | None) -> str | None:
    """Return the error of the lowest rank in a replica that has one."""
    if replica is None:
        return own_error
    errors: list[str | None] = [None] * replica.size()
    dist.all_gather_object(errors, own_error, group=replica)
    return next(filter(None, errors), None)
