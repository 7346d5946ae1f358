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

    def build(*overrides, architecture=None, capability=(9, 0)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        return vllm_arguments(
            EngineSettings.of(config_with(*overrides), "vllm"),
            tmp_path,
            architecture or tf.Qwen2Config(),
            torch.bfloat16,
            0,
            1,
        )

    return build


def test_a_users_compilation_config_adds_to_ours(arguments):
    found = arguments(f"{OWN}.compilation_config={{cudagraph_mode:PIECEWISE,pass_config:{{enable_sp:false}}}}")
    passes = {"fuse_allreduce_rms": False, "enable_sp": False}
    assert found["compilation_config"] == {"cudagraph_mode": "PIECEWISE", "pass_config": passes}


def test_a_b200_gets_an_attention_kernel_that_needs_no_toolkit(arguments):
    assert arguments(capability=(10, 0))["attention_backend"] == "FLASH_ATTN"
    assert "attention_backend" not in arguments()
    assert "attention_backend" not in arguments(f"{OWN}.attention_config.backend=TRITON_ATTN", capability=(10, 0))


@pytest.mark.parametrize(("overrides", "pixels"), [([], 512 * 28**2), (["data.max_pixels=200000"], 200000)])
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
    line = [*sizes, f"{ROLLOUT}.quantization=fp8", "actor_rollout_ref.actor.megatron.router_replay.mode=R3"]
    parsed = EngineArgs(**arguments(*line))
    assert parsed.enable_expert_parallel and parsed.aux_output_config.enabled and parsed.enable_prefix_caching
    assert parsed.quantization in _ONLINE_SHORTHANDS
    assert config_with(*line).correction.rollout_is == "token"
