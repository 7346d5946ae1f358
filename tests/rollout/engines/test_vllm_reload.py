"""What a weight sync holds in memory and leaves stale, on the paths that only a GPU takes."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rollout.models.specs import MODEL_SPECS
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import open_workers

pytestmark = needs_vllm


class ModelWithSinks(torch.nn.Module):
    """As gpt-oss does, it copies its sinks directly.

    As FlashInfer does, its attention keeps them in fp32.
    """

    has_sink = True

    def __init__(self):
        super().__init__()
        self.sinks = torch.nn.Parameter(torch.zeros(4, dtype=torch.bfloat16), requires_grad=False)
        self.in_fp32, self.received_bytes = torch.zeros(4), []
        self.impl = SimpleNamespace(
            process_weights_after_loading=lambda _: self.in_fp32.copy_(self.sinks)
        )

    def load_weights(self, weights):
        for _, tensor in weights:
            self.received_bytes.append(tensor.untyped_storage().nbytes())
            self.sinks.data.copy_(tensor)
        return {"sinks"}


def test_sinks_reach_attention_and_keep_no_bucket_alive():
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    from rollout.engines.vllm import reload

    model, bucket = ModelWithSinks(), torch.arange(100, dtype=torch.bfloat16)
    record_metadata_for_reloading(model)
    config = SimpleNamespace(model_config=SimpleNamespace(dtype=torch.bfloat16, quantization=None))
    worker = SimpleNamespace(get_model=lambda: model, vllm_config=config)
    with mock.patch.object(reload, "set_current_vllm_config"):
        reload.reload_weights(
            worker, [("attn.sinks", bucket[5:9])], MODEL_SPECS["gpt_oss"], on_cpu=False
        )
    assert (model.in_fp32.tolist(), model.received_bytes) == ([5, 6, 7, 8], [8])


@pytest.mark.slow
def test_padded_experts_are_quantized_as_soon_as_their_layer_has_come(ray_cluster, tiny_model):
    def without_fp8_kernels(_worker):
        """vLLM's own code pads, loads and quantizes the experts. Only their kernel is left out."""
        from vllm.model_executor.layers.quantization.online import fp8

        from rollout.engines.vllm import cpu

        def keep(_method, layer, w13, w2, w13_scale, *_):
            layer.quantized = w13.float() * w13_scale.repeat_interleave(128, 1).repeat_interleave(
                128, 2
            )
            layer.last_columns = w2[-1].float().abs().sum(0)

        fp8.select_fp8_moe_backend = lambda **_: (None, None)
        fp8._Fp8OnlineMoEBase._setup_kernel, cpu.repack = keep, lambda model: None

    def sync(worker):
        engine = worker.generation.engine
        [model] = engine._engine.collective_rpc(lambda inner: inner.get_model())
        layers = [layer for layer in model.modules() if hasattr(layer, "quantized")]
        weights, unfinished = dict(worker.training.models["actor"].full_weights(True)), []

        def sent():
            yield from weights.items()
            unfinished.extend(layer.w13_weight.is_meta for layer in layers)

        engine.load(sent(), 1)
        gate = weights["model.layers.0.mlp.experts.0.gate_proj.weight"].float()
        found = layers[0].quantized[0, : gate.shape[0], : gate.shape[1]]
        assert gate.shape[0] % 128 and (found - gate).norm() < 0.1 * gate.norm()
        assert layers[-1].last_columns.count_nonzero() == gate.shape[0], (
            "the last expert has come in time"
        )
        return unfinished

    quantization = "{quantization:online,quantization_config:{moe:fp8_per_block}}"
    fp8 = f"+{ROLLOUT}.engine_kwargs.vllm={quantization}"
    with open_workers(1) as load:
        load(tiny_model()).group.run(without_fp8_kernels)
        workers = load(
            tiny_model("qwen3_moe"), f"{ROLLOUT}.name=vllm", "trainer.precision=bf16", fp8
        )
        assert workers.group.run(sync) == [[False, False]]
