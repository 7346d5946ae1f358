"""A worker that generates. By itself it holds no model but the engine's, with the weights of the model's files."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack, nullcontext

import torch
import torch.distributed as dist
import transformers
from torch import nn

from config.schema import MODEL, Config
from rollout.agents.runner import Agents
from rollout.batch import Batch, objects
from rollout.engines.base import Engine, Sampling
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.engines.vllm.arguments import GPU_SHARE, vllm_arguments
from rollout.episodes import Episode, SingleTurnRequests
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture
from rollout.scheduler import NewRequests, Replica, Scheduler, StopPolicy, run_episodes
from rollout.tokenizer import Tokenizer
from single_controller.base import Dispatch, register
from workers.device_worker import DeviceWorker
from workers.models.adapter import Adapter
from workers.models.info import ModelInfo
from workers.models.loading import file_weights

log = logging.getLogger("tandem")
# Of a CPU worker's memory. The models stay in it while the engine runs.
CPU_SHARE = 0.25


class Notices(logging.Handler):
    """Keeps Tandem's warnings for the driver to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


class EngineWorker(DeviceWorker):
    _rollouts = 0

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._agents: Agents | None = None
        self._notices = Notices()
        self._cleanup = ExitStack()
        if config.trainer.launcher == "ray":  # In the driver's process, a warning shows at once.
            log.addHandler(self._notices)
        transformers.logging.disable_progress_bar()

    @register(Dispatch.ONE_TO_ALL)
    def load_plugins(self, load: Callable[[], None]) -> None:
        load()

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, name: str | None) -> None:
        """First, while the device is empty: vLLM sizes its cache by what is free. SFT and replays have no engine."""
        self.folder = model_folder(self.config.model.path, f"{MODEL}.path")
        self.tokenizer = Tokenizer(self.folder, self.config.model, learns_turn_end=self.config.supervised)
        self._replica = self.device.subgroup(self.config.rollout.tensor_model_parallel_size, "gloo")
        self.engine = self.build_engine(name) if name else None

    @register(Dispatch.ONE_TO_ALL)
    def start_agents(self, build: Callable[[Tokenizer], Agents]) -> None:
        if self._leads_replica:
            self._agents = build(self.tokenizer)
            self._cleanup.callback(self._agents.close)

    def build_engine(self, name: str) -> Engine:
        config, device = self.config, self.device
        architecture = read_architecture(self.folder, config.model)
        if name == "hf":
            meta_model = build_meta_model(architecture, device.dtype, config.model.trust_remote_code)
            limits = Limits(
                config.rollout.max_num_seqs, config.rollout.max_num_batched_tokens, self._budget(meta_model)
            )
            return BuiltinEngine(meta_model, device.torch_device, limits)
        from rollout.engines.vllm.engine import VllmEngine, leave_process_groups

        arguments = vllm_arguments(config, self.folder, architecture, device.dtype, self.rank, self.world_size)
        self._cleanup.callback(leave_process_groups)
        engine = VllmEngine(arguments, device.torch_device)
        self._cleanup.callback(engine.close)
        return engine

    def close(self) -> None:
        """The models go first, since vLLM needs their room to shut down."""
        with self._cleanup:
            vars(self).clear()
            gc.collect()
        super().close()

    def _budget(self, meta_model: nn.Module) -> float:
        """The bytes that the built-in engine may use beside its weights."""
        if not self.device.is_gpu:
            return CPU_SHARE * self.device.capacity
        share = self.config.rollout.gpu_memory_utilization or GPU_SHARE
        return share * self.device.capacity - sum(parameter.nbytes for parameter in meta_model.parameters())

    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, with_critic: bool) -> dict[str, ModelInfo]:
        model, engine = self.config.model, self._ready_engine()
        meta_model = build_meta_model(read_architecture(self.folder, model), self.device.dtype, model.trust_remote_code)
        adapter = Adapter(meta_model, model) if model.lora_adapter_path else None
        weights = file_weights(meta_model, self.folder, adapter, engine.uses_checkpoint_names)
        engine.load(((name, tensor.to(self.device.torch_device)) for name, tensor in weights), version=0)
        return {}

    @register(Dispatch.ONE_TO_ALL)
    def sync_weights(self) -> None:
        self._ready_engine()

    @register(Dispatch.DP_COMPUTE)
    def generate(self, episodes: list[Episode], sampling: Sampling, stream: str, terms: StopPolicy) -> Batch | None:
        """The first rank of a replica gets its episodes and answers, unless it is interrupted."""
        engine = self._ready_engine()
        self._rollouts += 1
        with (
            self._agents.request_source(sampling, stream)
            if self._agents
            else nullcontext(SingleTurnRequests(sampling, stream)) as request_source
        ):
            scheduler = Scheduler(request_source, episodes, terms, self._counter) if self._leads_replica else None
            batch = run_episodes(engine, scheduler, Replica(self._share, lambda: self.interrupted, self.note_progress))
        if batch is None:
            return None
        return batch.without_images().with_columns(texts=objects(self.tokenizer.decode(batch.final_responses())))

    @register(Dispatch.ONE_TO_ALL)
    def status(self) -> tuple[dict[str, float], list[str]]:
        """Memory metrics, and the warnings since the last call."""
        lines, self._notices.lines = self._notices.lines, []
        return self.device.memory_metrics(), lines

    def _ready_engine(self) -> Engine:
        assert self.engine, "this run does not generate"
        return self.engine

    @property
    def _leads_replica(self) -> bool:
        return self.rank % self.config.rollout.tensor_model_parallel_size == 0

    def _counter(self, name: str, amount: int) -> int:
        return self.store.add(f"rollout/{self._rollouts}/{name}", int(amount))

    def _share(self, orders: NewRequests) -> NewRequests:
        """Most steps add no request, and then one integer says so."""
        if self._replica is None:
            return orders
        count = torch.tensor(-1 if orders is None else len(orders))
        dist.broadcast(count, group=self._replica, group_src=0)
        if count <= 0:
            return None if count < 0 else []
        box = [orders]
        dist.broadcast_object_list(box, group=self._replica, group_src=0)
        return box[0]
