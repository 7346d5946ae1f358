"""Run vLLM inside the worker's own process, behind the `Engine` protocol."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import cleanup_dist_env_and_memory, get_tp_group
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.sampling_params import RequestOutputKind

from config.errors import first_line
from config.log import log
from rollout.batch import Array, Finish
from rollout.engines.base import Completion, Part, Request, require_all_loaded, require_weights
from rollout.engines.vllm import cpu as vllm_cpu
from rollout.engines.vllm.images import VllmImageInputs
from rollout.engines.vllm.toolkit import avoid_kernels_that_need_nvcc
from rollout.models.specs import ModelSpec

FINISH_REASONS = {"stop": Finish.STOP, "length": Finish.LENGTH}


class VllmEngine:
    """An `Engine` on vLLM's `LLMEngine`.

    Building one is a collective of all ranks. The ranks of a replica must then make the same calls.
    """

    uses_checkpoint_names = True
    working_bytes = 0.0

    def __init__(self, arguments: dict[str, Any], spec: ModelSpec, device: torch.device) -> None:
        self._spec = spec
        self.version: int | None = None
        self._on_cpu, arguments = device.type == "cpu", dict(arguments)
        records_by_hand = self._on_cpu and arguments.pop("enable_return_routed_experts", False)
        if not self._on_cpu:
            avoid_kernels_that_need_nvcc()
        precision = torch.get_float32_matmul_precision()
        with (
            torch.random.fork_rng(devices=[] if self._on_cpu else [device]),
            vllm_cpu.without_shared_memory() if self._on_cpu else nullcontext(),
            self._eager_on_cpu(),
        ):
            self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        torch.set_float32_matmul_precision(precision)
        _unlink_shared_memory()
        if records_by_hand:
            self._engine.collective_rpc(lambda worker: vllm_cpu.record_experts(self._engine, worker))
        # Only a replica's first rank returns the chosen experts, but each has a scheduler, which would insist on them.
        if not get_tp_group().is_first_rank:
            self._engine.engine_core.engine_core.scheduler.aux_output_connector = None
        self._image_inputs = VllmImageInputs(spec.images, arguments["dtype"])

    def add(self, request: Request) -> None:
        require_weights(self)
        sampling = request.sampling
        parameters = SamplingParams(
            max_tokens=request.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=request.seed,
            stop_token_ids=list(sampling.stop_ids),
            ignore_eos=True,  # Otherwise vLLM would add stop ids of its own.
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        if request.image_inputs:
            prompt = self._image_inputs.prompt(request)
        else:
            prompt = {"prompt_token_ids": list(request.prompt_ids)}
        self._engine.add_request(_vllm_request_id(request.id), prompt, parameters)

    def step(self) -> list[Completion]:
        if not self._engine.has_unfinished_requests():
            return []
        with self._eager_on_cpu():
            return list(map(_completion, self._engine.step()))

    def sampled(self, ids: Collection[int]) -> dict[int, list[int]]:
        states = {int(state.external_req_id): state for state in self._engine.output_processor.request_states.values()}
        return {key: state.detokenizer.output_token_ids for key, state in states.items() if key in ids}

    def abort(self, ids: Sequence[int]) -> list[Completion]:
        """Abort the requests. vLLM gives no output for them, so their tokens are read from its request states."""
        aborted, paused = set(ids), []
        for state in self._engine.output_processor.request_states.values():
            request_id = int(state.external_req_id)
            if request_id in aborted and (token_ids := state.detokenizer.output_token_ids):
                choices = np.concatenate(state.routed_experts_chunks) if state.routed_experts_chunks else None
                entries = state.logprobs_processor.logprobs
                paused.append(_completion_of(request_id, token_ids, entries, Finish.PAUSED, choices))
        self._engine.abort_request(list(map(_vllm_request_id, ids)))
        return paused

    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.version = None
        self._engine.collective_rpc(self._reload, args=(weights,))
        self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache after a weight sync, because requests are still running.")
        self.version = version

    def clear_prefix_cache(self) -> None:
        if not self._engine.has_unfinished_requests():  # vLLM would refuse.
            self._engine.reset_prefix_cache()

    def sleep(self) -> None:
        self.version = None
        self._engine.sleep(level=2)

    def wake(self, part: Part) -> None:
        awake = self._engine.wake_up([part])
        if part == "kv_cache" and not awake:
            raise RuntimeError("vLLM is still asleep after both of its parts were woken.")

    def close(self) -> None:
        """Shut vLLM down, so that the process can start another engine.

        vLLM can free only memory that is mapped, so a sleeping engine is woken first.
        """
        try:
            if self._engine.is_sleeping():
                self._engine.wake_up()
            self._engine.engine_core.shutdown()
        except Exception as error:  # The run's own result or error matters more.
            log.warning("warning: vLLM did not shut down cleanly: %s", first_line(error))
        del self._engine

    def _eager_on_cpu(self) -> AbstractContextManager[Any]:
        """Turn compilation off on a CPU. Even an eager engine would compile its sampler, which never pays off there."""
        return torch.compiler.set_stance("force_eager") if self._on_cpu else nullcontext()

    @torch.no_grad()
    def _reload(self, worker: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Do what vLLM's `reload_weights` does, but raise where it only warns about a parameter that was left out."""
        model, spec, held_back = worker.get_model(), self._spec, []

        def layerwise() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in spec.vllm_weights(weights) if spec.vllm_weights else weights:
                if name.endswith(spec.vllm_loads_last):
                    held_back.append((name, tensor))
                else:
                    yield name, tensor

        with set_current_vllm_config(worker.vllm_config):
            initialize_layerwise_reload(model)
            loaded = model.load_weights(layerwise())
            finalize_layerwise_reload(model, worker.vllm_config.model_config)
            if held_back:
                loaded |= model.load_weights(held_back)
            if self._on_cpu:
                vllm_cpu.repack(model)
        # Qwen3-VL adds these to every token, and relies on their being zero. Sleep drops their contents.
        for buffer in getattr(model, "deepstack_input_embeds", ()):
            buffer.zero_()
        if loaded is not None and worker.vllm_config.model_config.quantization is None:  # Scales are never sent.
            require_all_loaded({name for name, _ in model.named_parameters()} - loaded)


def leave_process_groups() -> None:
    """Destroy vLLM's process groups. This also works after a start that failed halfway."""
    cleanup_dist_env_and_memory()


def _unlink_shared_memory() -> None:
    """Unlink the queue that the replica's ranks have opened, so that it cannot outlive workers that are killed."""
    ring = getattr(get_tp_group().mq_broadcaster, "buffer", None)
    if ring is not None and ring.is_creator:
        ring.shared_memory.unlink()
        ring.is_creator = False


def _vllm_request_id(request_id: int) -> str:
    return f"{request_id:020d}"


def _completion(output: Any) -> Completion:
    [sample] = output.outputs
    if sample.finish_reason not in FINISH_REASONS:
        raise RuntimeError(f"vLLM ended request {output.request_id} with the reason {sample.finish_reason!r}.")
    finish = FINISH_REASONS[sample.finish_reason]
    return _completion_of(int(output.request_id), sample.token_ids, sample.logprobs, finish, sample.routed_experts)


def _completion_of(
    request_id: int, token_ids: Sequence[int], entries: Any, finish: Finish, choices: Array | None
) -> Completion:
    log_probs = [entry[token].logprob for token, entry in zip(token_ids, entries, strict=True)]
    if choices is not None and choices.dtype == np.uint16:  # torch has few operations for that type.
        choices = choices.view(np.int16)
    return Completion(request_id, list(token_ids), log_probs, finish, routed_experts=choices)
