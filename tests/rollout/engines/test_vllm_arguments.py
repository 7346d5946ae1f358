"""What vLLM is started with on a GPU. Its own argument classes must accept it."""

import pytest
import torch
import transformers as tf

from rollout.engines.settings import EngineSettings
from rollout.engines.vllm.arguments import vllm_arguments
from tests.support.launches import ROLLOUT, config_with, needs_vllm

OWN = f"+{ROLLOUT}.engine_kwargs.vllm"


@pytest.fixture
def arguments(monkeypatch, tmp_path):
    (tmp_path / "config.json").write_text("{}")

    def build(*overrides, architecture=None, capability=(9, 0), dtype=torch.bfloat16):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return vllm_arguments(
            EngineSettings.of(config_with(*overrides), "vllm"),
            tmp_path,
            architecture or tf.Qwen2Config(),
            dtype,
            0,
            1,
        )

    return build


def test_a_users_compilation_config_adds_to_ours(arguments):
    found = arguments(
        f"{OWN}.compilation_config={{cudagraph_mode:PIECEWISE,pass_config:{{enable_sp:false}}}}"
    )
    passes = {"fuse_allreduce_rms": False, "enable_sp": False}
    assert found["compilation_config"] == {"cudagraph_mode": "PIECEWISE", "pass_config": passes}


def test_a_b200_gets_an_attention_kernel_that_needs_no_toolkit(arguments):
    assert arguments(capability=(10, 0))["attention_backend"] == "FLASH_ATTN"
    assert "attention_backend" not in arguments()
    assert "attention_backend" not in arguments(
        f"{OWN}.attention_config.backend=TRITON_ATTN", capability=(10, 0)
    )


@pytest.mark.parametrize(
    ("architecture", "dtype", "backend"),
    [
        # Only its global layers have heads of 512.
        (tf.Gemma4TextConfig(), torch.bfloat16, "TRITON_ATTN"),
        (tf.Gemma3Config(), torch.bfloat16, "TRITON_ATTN"),
        (tf.Gemma3Config(text_config={"head_dim": 128}), torch.bfloat16, "FLASH_ATTN"),
        (tf.Gemma3TextConfig(), torch.bfloat16, "FLASH_ATTN"),
        (tf.Qwen2Config(), torch.float32, "TRITON_ATTN"),
    ],
    ids=["gemma4", "gemma3-images", "gemma3-27b-images", "gemma3-text", "fp32"],
)
def test_a_b200_gets_triton_for_what_flash_attention_cannot_run(
    arguments, architecture, dtype, backend
):
    assert (
        arguments(architecture=architecture, capability=(10, 0), dtype=dtype)["attention_backend"]
        == backend
    )


@pytest.mark.parametrize(
    ("overrides", "pixels"), [([], 512 * 28**2), (["data.max_pixels=200000"], 200000)]
)
def test_it_profiles_the_largest_image_of_the_launch(arguments, overrides, pixels):
    found = arguments("data.max_prompt_length=512", *overrides, architecture=tf.Qwen2_5_VLConfig())
    assert found["mm_processor_kwargs"]["max_pixels"] == pixels


@needs_vllm
def test_vllm_knows_every_argument(arguments):
    from vllm import EngineArgs
    from vllm.config import AttentionConfig

    engine = EngineArgs(**arguments(architecture=tf.Qwen2_5_VLConfig(), capability=(10, 0)))
    assert AttentionConfig.validate_backend_before(engine.attention_backend).name == "FLASH_ATTN"
    assert engine.compilation_config.pass_config.fuse_allreduce_rms is False


@needs_vllm
def test_vllm_knows_the_arguments_for_experts_and_fp8(arguments):
    from vllm import EngineArgs
    from vllm.config.quantization import _ONLINE_SHORTHANDS

    sizes = [f"{ROLLOUT}.{name}_parallel_size=2" for name in ("tensor_model", "expert")]
    line = [
        *sizes,
        f"{ROLLOUT}.quantization=fp8",
        "actor_rollout_ref.actor.megatron.router_replay.mode=R3",
    ]
    parsed = EngineArgs(**arguments(*line))
    assert parsed.enable_expert_parallel
    assert parsed.aux_output_config.enabled
    assert parsed.enable_prefix_caching
    assert parsed.quantization in _ONLINE_SHORTHANDS
    assert config_with(*line).correction.rollout_is == "token"


@needs_vllm
def test_fp8_leaves_the_routers_alone(arguments):
    from vllm import EngineArgs
    from vllm.model_executor.layers.fused_moe import GateLinear, RoutedExperts
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    fp8 = OnlineQuantizationConfig(
        EngineArgs(**arguments(f"{ROLLOUT}.quantization=fp8")).quantization_config
    )
    fp8.packed_modules_mapping = {"gate_up_proj": ["gate_proj", "up_proj"]}
    for router in ("mlp.gate", "feed_forward.gate", "mlp.router"):
        assert not fp8.resolve_quant_method_cls(GateLinear, f"model.layers.0.{router}")
    assert fp8.resolve_quant_method_cls(
        MergedColumnParallelLinear, "model.layers.0.mlp.gate_up_proj"
    )
    assert fp8.resolve_quant_method_cls(RoutedExperts, "model.layers.0.mlp.experts")
