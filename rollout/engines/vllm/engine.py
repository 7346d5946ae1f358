"""Run vLLM inside the worker's own process, behind the `Engine` protocol."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory, get_tp_group
from vllm.inputs import tokens_input
from vllm.v1.core.sched.interface import PauseState

from config.errors import first_line
from config.log import log
from rollout.engines.adapters import Updates
from rollout.engines.base import Completion, Part, Request, require_weights
from rollout.engines.grammars import Grammars, Guide
from rollout.engines.running import RunningRequest
from rollout.engines.vllm import cpu as vllm_cpu
from rollout.engines.vllm.adapters import VllmAdapters, starting_with_slots
from rollout.engines.vllm.arguments import obstacle_to_kept_sets
from rollout.engines.vllm.block_hashes import quick_hasher
from rollout.engines.vllm.cpu_sampler import DRAWN_TOKENS
from rollout.engines.vllm.guides import attach_guide
from rollout.engines.vllm.images import VllmImageInputs
from rollout.engines.vllm.kept_sets import returning_kept_sets
from rollout.engines.vllm.outputs import Outputs
from rollout.engines.vllm.reload import reload_weights
from rollout.engines.vllm.toolkit import avoid_kernels_that_need_nvcc
from rollout.models.specs import ModelSpec


class VllmEngine:
    """An `Engine` on the core of vLLM's `LLMEngine`: its scheduler and its model runner.

    Building one is a collective of all ranks. The ranks of a replica must then make the same calls.
    """

    uses_checkpoint_names = True
    working_bytes = 0.0

    def __init__(
        self, arguments: dict[str, Any], spec: ModelSpec, device: torch.device, grammars: Grammars
    ) -> None:
        self._spec, self._grammars = spec, grammars
        self.version: int | None = None
        self._on_cpu, arguments = device.type == "cpu", dict(arguments)
        records_by_hand = self._on_cpu and arguments.pop("enable_return_routed_experts", False)
        has_slots = arguments.get("enable_lora", False)
        if not self._on_cpu:
            avoid_kernels_that_need_nvcc()
        # vLLM seeds torch and sets this precision for the whole process, which the trainer shares.
        precision = torch.get_float32_matmul_precision()
        with (
            torch.random.fork_rng(devices=[] if self._on_cpu else [device]),
            vllm_cpu.without_shared_memory() if self._on_cpu else nullcontext(),
            starting_with_slots() if has_slots else nullcontext(),
            self._eager_on_cpu(),
        ):
            self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        torch.set_float32_matmul_precision(precision)
        _unlink_shared_memory()
        self._client, self._core = self._engine.engine_core, self._engine.engine_core.engine_core
        self._outputs = self._engine.output_processor = Outputs()
        self._unread: deque[tuple[list[Any], int]] = deque()
        """What `_finish_steps_in_flight` has waited for: each step's outputs and weight version."""
        self._loads = 0
        if hasher := self._core.request_block_hasher:
            self._core.request_block_hasher = quick_hasher(
                hasher, self._core.scheduler.hash_block_size
            )
        if records_by_hand:
            self._engine.collective_rpc(
                lambda worker: vllm_cpu.record_experts(self._engine, worker)
            )
        # Only a replica's first rank returns the chosen experts, but each has a scheduler, which
        # would insist on them.
        if not get_tp_group().is_first_rank:
            self._core.scheduler.aux_output_connector = None
        self._obstacle = obstacle_to_kept_sets(arguments)
        self._image_inputs = VllmImageInputs(spec.images, arguments["dtype"])
        self._runner = self._core.model_executor.driver_worker.model_runner
        self._adapters = VllmAdapters(self._runner, spec) if has_slots else None

    def add(self, request: Request) -> None:
        require_weights(self)
        sampling = request.sampling
        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            **self._seed_arguments(request),
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # Otherwise vLLM would add stop ids of its own.
            logprobs=request.top_log_probs,
            detokenize=False,
            skip_clone=True,
        )
        prompt = (
            self._image_inputs.prompt(request)
            if request.image_inputs
            else tokens_input(list(request.prompt_ids))
        )
        # Requests that run through a load keep their blocks, and the salt hides those from all
        # later requests.
        prompt["cache_salt"] = str(self._loads)
        lora = None
        if sampling.adapter is not None:
            lora = self._require_adapters().requests[sampling.adapter]
            prompt["cache_salt"] += f"/{lora.lora_int_id}"
        processed = self._engine.input_processor.process_inputs(
            "", prompt, parameters, supported_tasks=("generate",), lora_request=lora
        )
        state = RunningRequest(request, self._guide(request))
        # A refused request runs one step without its constraint, and then ends with its error.
        state.needs_kept_sets &= not state.error
        processed.request_id = self._outputs.open(state)
        self._client.add_request(processed)
        # The scheduler has its own object for the request only now.
        if state.guide and not state.error:
            attach_guide(self._core.scheduler, processed.request_id, state.guide)

    def add_adapter(self, name: str, updates: Updates) -> None:
        self._require_adapters().add(name, updates)

    def remove_adapter(self, name: str) -> None:
        self._require_adapters().remove(name)

    def step(self) -> list[Completion]:
        if not self._outputs.request_states:
            self._unread.clear()
            return []
        ended = self._outputs.take(*(self._unread.popleft() if self._unread else self._step_core()))
        # vLLM has dropped the others itself, but does not know that these have ended.
        self.abort([completion.id for completion in ended if completion.error])
        self._outputs.close(completion.id for completion in ended)
        return ended

    def running(self, ids: Collection[int]) -> list[RunningRequest]:
        return self._outputs.running(ids)

    def abort(self, ids: Sequence[int]) -> None:
        # Given several, vLLM frees their blocks in the order of a set, which differs between the
        # ranks of a replica.
        for name in self._outputs.close(ids):
            self._client.abort_requests([name])

    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        # The step in flight is stamped with the old version. After that there is none until the
        # load is whole.
        self._finish_steps_in_flight()
        self.version = None
        with self._adapters.unwrapped() if self._adapters else nullcontext():
            self._engine.collective_rpc(reload_weights, args=(weights, self._spec, self._on_cpu))
        self._loads += 1
        # The core's own method would warn of running requests. One that still needs an image
        # encodes it again.
        self._core.scheduler.reset_encoder_cache()
        self._core.model_executor.reset_encoder_cache()
        self.clear_prefix_cache()
        self.version = version

    def clear_prefix_cache(self) -> None:
        if not self._outputs.request_states:  # vLLM would refuse.
            self._finish_steps_in_flight()
            self._engine.reset_prefix_cache()

    def sleep(self) -> None:
        self._finish_steps_in_flight()
        self.version = None
        # Level 2 drops the weights, where level 1 would copy them to the host.
        self._engine.sleep(level=2)

    def wake(self, part: Part) -> None:
        awake = self._engine.wake_up([part])
        if part == "weights" and self._adapters:
            self._adapters.reset()
        if part == "kv_cache" and not awake:
            raise RuntimeError("vLLM is still asleep after both of its parts were woken.")

    def close(self) -> None:
        """Shut vLLM down, so that the process can start another engine.

        vLLM can free only memory that is mapped, so a sleeping engine is woken first.
        """
        try:
            if self._engine.is_sleeping():
                self._engine.wake_up()
            self._client.shutdown()
        except Exception as error:  # The run's own result or error matters more.
            log.warning("warning: vLLM did not shut down cleanly: %s", first_line(error))
        del self._engine, self._client, self._core, self._runner, self._adapters

    def _require_adapters(self) -> VllmAdapters:
        if not self._adapters:
            raise RuntimeError("An engine that was built without slots cannot run an adapter.")
        return self._adapters

    def _seed_arguments(self, request: Request) -> dict[str, Any]:
        """Seed a request so that it draws none of its random numbers twice."""
        is_going_on = request.keeps_seed and request.resumed_tokens
        if not is_going_on or self._runner.vllm_config.use_v2_model_runner:
            return {"seed": request.seed}  # That runner draws by the token's position.
        if self._on_cpu:
            return {"seed": request.seed, "extra_args": {DRAWN_TOKENS: request.resumed_tokens}}
        return {"seed": request.seed_after(request.resumed_tokens)}

    def _guide(self, request: Request) -> Guide | None:
        if request.constraint and self._obstacle:
            return self._grammars.refusal(f"vLLM cannot follow a constraint with {self._obstacle}")
        return self._grammars.guide(request)

    def _step_core(self) -> tuple[list[Any], int]:
        recording = (
            returning_kept_sets(self._runner) if self._outputs.needing_kept_sets else nullcontext()
        )
        with self._eager_on_cpu(), recording:
            return self._client.get_output().outputs, require_weights(self)

    def _finish_steps_in_flight(self) -> None:
        """Wait for the step that vLLM has begun ahead of time, as on a GPU, and begin no other.

        It must neither run into new weights nor outlive a reset of the cache. The next `step`
        returns its tokens.
        """
        if not self._core.batch_queue:
            return
        self._core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
        while self._core.batch_queue:
            outputs, version = self._step_core()
            if outputs:
                self._unread.append((outputs, version))
        self._core.scheduler.set_pause_state(PauseState.UNPAUSED)

    def _eager_on_cpu(self) -> AbstractContextManager[Any]:
        """Turn compilation off on a CPU.

        Even an eager engine would compile its sampler, which never pays off there.
        """
        return torch.compiler.set_stance("force_eager") if self._on_cpu else nullcontext()


def leave_process_groups() -> None:
    """Destroy vLLM's process groups. This also works after a start that failed halfway."""
    cleanup_dist_env_and_memory()


def _unlink_shared_memory() -> None:
    """Unlink the queue that the replica's ranks have opened, lest it outlive killed workers."""
    ring = getattr(get_tp_group().mq_broadcaster, "buffer", None)
    if ring is not None and ring.is_creator:
        ring.shared_memory.unlink()
        ring.is_creator = False
