"""The generation half of a device's worker: an inference engine, and the agent loops that drive it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist

from config.schema import MODEL
from rollout.agents.runner import Agents
from rollout.batch import Batch, objects
from rollout.engines.base import Engine, Sampling
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.settings import EngineSettings
from rollout.engines.vllm.arguments import vllm_arguments
from rollout.episodes import Episode, RequestSource, SingleTurnRequests
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture
from rollout.models.specs import vllm_spec_of
from rollout.scheduler import NewRequests, Replica, Scheduler, StopPolicy, run_episodes
from rollout.tokenizer import Tokenizer
from single_controller.base import Dispatch, register
from workers.device_worker import DeviceWorker
from workers.runtime.offload import OffloadManager
from workers.weight_sync import FileWeightSync, WeightSync

# The built-in engine may use this fraction of a CPU worker's memory. The models stay in that memory while it runs.
CPU_MEMORY_FRACTION = 0.25


class GenerationWorker:
    """The part of a worker that samples responses. The ranks of a tensor-parallel engine form one replica."""

    def __init__(self, host: DeviceWorker, settings: EngineSettings, offload: OffloadManager) -> None:
        folder = model_folder(settings.model.path, f"{MODEL}.path")
        replica_size = settings.rollout.tensor_model_parallel_size
        self._host = host
        self._offload = offload
        self._tokenizer = Tokenizer(folder, settings.model)
        self._replica_group = host.device.subgroup(replica_size, "gloo")
        self._leads_replica = host.rank % replica_size == 0
        self._agents: Agents | None = None
        self._rollouts = 0
        self.weight_sync: WeightSync = FileWeightSync(folder, settings.model, host.device)
        self.engine = build_engine(host, settings, folder)
        offload.add_engine(self.engine, sleeps=settings.rollout.free_cache_engine)

    @register(Dispatch.ONE_TO_ALL)
    def start_agents(self, build: Callable[[Tokenizer], Agents]) -> None:
        if self._leads_replica:
            self._agents = build(self._tokenizer)
            self._host.cleanup.callback(self._agents.close)

    @register(Dispatch.ONE_TO_ALL)
    def sync_weights(self) -> None:
        """Wake the engine and give it the newest weights. It stays awake until a model next computes."""
        with self._offload.waking_engine():
            self.weight_sync.update_weights(self.engine)

    @register(Dispatch.DP_COMPUTE)
    def generate(self, episodes: list[Episode], sampling: Sampling, stream: str, policy: StopPolicy) -> Batch | None:
        """Run the episodes. Only the first rank of a replica has any, and it returns them unless it is interrupted."""
        self.sync_weights()
        self._rollouts += 1
        replica = Replica(self._broadcast, lambda: self._host.interrupted, self._host.note_progress)
        with self._request_source(sampling, stream) as requests:
            scheduler = Scheduler(requests, episodes, policy, self._add_to_counter) if self._leads_replica else None
            batch = run_episodes(self.engine, scheduler, replica)
        if batch is None:
            return None
        return batch.without_images().with_columns(texts=objects(self._tokenizer.decode(batch.final_responses())))

    def _request_source(self, sampling: Sampling, stream: str) -> AbstractContextManager[RequestSource]:
        if self._agents:
            return self._agents.request_source(sampling, stream)
        return nullcontext(SingleTurnRequests(sampling, stream))

    def _add_to_counter(self, name: str, amount: int) -> int:
        return self._host.store.add(f"rollout/{self._rollouts}/{name}", int(amount))

    def _broadcast(self, requests: NewRequests) -> NewRequests:
        """Give every rank of the replica the first rank's new requests. Most steps have none, and send one integer."""
        if self._replica_group is None:
            return requests
        count = torch.tensor(-1 if requests is None else len(requests))
        dist.broadcast(count, group=self._replica_group, group_src=0)
        if count <= 0:
            return None if count < 0 else []
        message = [requests]
        dist.broadcast_object_list(message, group=self._replica_group, group_src=0)
        return message[0]


def build_engine(host: DeviceWorker, settings: EngineSettings, folder: Path) -> Engine:
    """Start the engine that the settings name. It is awake, and has no weights yet."""
    device, rollout = host.device, settings.rollout
    architecture = read_architecture(folder, settings.model, settings.context_length)
    if settings.name == "hf":
        meta_model = build_meta_model(architecture, device.dtype, settings.model.trust_remote_code)
        budget = CPU_MEMORY_FRACTION * device.capacity
        if device.is_gpu:
            weights = sum(parameter.nbytes for parameter in meta_model.parameters())
            budget = settings.gpu_memory_utilization * device.capacity - weights
        limits = Limits(rollout.max_num_seqs, rollout.max_num_batched_tokens, budget)
        return BuiltinEngine(meta_model, device.torch_device, limits)
    from rollout.engines.vllm.engine import VllmEngine, leave_process_groups

    arguments = vllm_arguments(settings, folder, architecture, device.dtype, host.rank, host.world_size)
    host.cleanup.callback(leave_process_groups)
    engine = VllmEngine(arguments, vllm_spec_of(architecture, settings.has_images), device.torch_device)
    host.cleanup.callback(engine.close)
    return engine
