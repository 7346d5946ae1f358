"""vLLM inside the worker's own process."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from vllm import EngineArgs, LLMEngine, SamplingParams
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.sampling_params import RequestOutputKind

from rollout import vllm_cpu
from rollout.batch import Finish
from rollout.engine import Completion, Part, Request, require_all_loaded, require_weights
from rollout.vllm_pictures import PictureInputs

FINISHES = {"stop": Finish.STOP, "length": Finish.LENGTH, None: Finish.PAUSED}


class VllmEngine:
    """Building one is a collective of all ranks. The ranks of a replica must then make the same calls."""

    uses_checkpoint_names = True

    def __init__(self, arguments: dict[str, Any], device: torch.device) -> None:
        self.version: int | None = None
        self._latest: dict[str, Any] = {}
        """An abort gives no output, so the last one is kept."""
        self._on_cpu = device.type == "cpu"
        precision = torch.get_float32_matmul_precision()
        with torch.random.fork_rng(), vllm_cpu.without_shared_memory() if self._on_cpu else nullcontext():
            self._engine = LLMEngine.from_engine_args(EngineArgs(**arguments))
        torch.set_float32_matmul_precision(precision)
        _unlink_shared_memory()
        self._pictures = PictureInputs(arguments["dtype"])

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
            ignore_eos=True,  # Or vLLM would add stop ids of its own.
            logprobs=0,
            detokenize=False,
            output_kind=RequestOutputKind.CUMULATIVE if sampling.may_pause else RequestOutputKind.FINAL_ONLY,
        )
        prompt = self._pictures.prompt(request) if request.pictures else {"prompt_token_ids": list(request.prompt_ids)}
        self._engine.add_request(_name(request.id), prompt, parameters)

    def step(self) -> list[Completion]:
        if not self._engine.has_unfinished_requests():
            return []
        outputs = self._engine.step()
        self._latest |= {output.request_id: output for output in outputs}
        return [_completion(self._latest.pop(output.request_id)) for output in outputs if output.finished]

    def abort(self, ids: Sequence[int]) -> list[Completion]:
        names = list(map(_name, ids))
        paused = [_completion(self._latest.pop(name)) for name in names if name in self._latest]
        self._engine.abort_request(names)
        return paused

    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.version = None
        self._engine.collective_rpc(self._reload, args=(weights,))
        self._engine.reset_encoder_cache()
        if not self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache after a weight sync, because requests are still running.")
        self.version = version

    def sleep(self) -> None:
        self.version = None
        self._engine.sleep(level=2)

    def wake(self, part: Part) -> None:
        awake = self._engine.wake_up([part])
        if part == "kv_cache" and not awake:
            raise RuntimeError("vLLM is still asleep after both of its parts were woken.")

    @torch.no_grad()
    def _reload(self, worker: Any, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The steps of vLLM's `reload_weights`, which only warns about a parameter that was left out."""
        model = worker.get_model()
        with set_current_vllm_config(worker.vllm_config):
            initialize_layerwise_reload(model)
            loaded = model.load_weights(weights)
            finalize_layerwise_reload(model, worker.vllm_config.model_config)
            if self._on_cpu:
                vllm_cpu.repack(model)
        if loaded is not None and worker.vllm_config.model_config.quantization is None:
            require_all_loaded({name for name, _ in model.named_parameters()} - loaded)


def _unlink_shared_memory() -> None:
    """The replica's ranks have opened their queue. Without a name, it cannot outlive workers that are killed."""
    ring = getattr(get_tp_group().mq_broadcaster, "buffer", None)
    if ring is not None and ring.is_creator:
        ring.shared_memory.unlink()
        ring.is_creator = False


def _name(request_id: int) -> str:
    return f"{request_id:020d}"


def _completion(output: Any) -> Completion:
    [sample] = output.outputs
    if sample.finish_reason not in FINISHES:
        raise RuntimeError(f"vLLM ended request {output.request_id} with the reason {sample.finish_reason!r}.")
    token_ids = list(sample.token_ids)
    log_probs = [entry[token].logprob for token, entry in zip(token_ids, sample.logprobs, strict=True)]
    return Completion(int(output.request_id), token_ids, log_probs, FINISHES[sample.finish_reason])
