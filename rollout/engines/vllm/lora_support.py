"""What vLLM's LoRA support can do with a model, and the arguments that switch it on."""

from typing import Any

from config.schema import ROLLOUT
from rollout.engines.settings import AdapterLimits
from rollout.models.linear_layers import HEAD_LAYER, adaptable_layers

SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
LARGEST_VOCABULARY = 258048
# These are the known ones. Any other model is refused when vLLM starts, or when it gets an adapter.
WITHOUT_LORA = ("bloom", "gpt2", "gptj")
WITHOUT_HEAD_LAYER = ("gemma2",)
OTHER_ENGINE = f"Use the built-in engine with {ROLLOUT}.name=hf, or train the whole model."


def slot_rank(max_rank: int) -> int:
    """Return the rank for which vLLM makes room, which it takes from a short list."""
    return next((rank for rank in SLOT_RANKS if rank >= max_rank), max_rank)


def obstacle_to_adapters(architecture: Any) -> str | None:
    """Return why vLLM cannot sample from adapters on a model, with the cure."""
    text = architecture.get_text_config()
    if getattr(text, "kv_lora_rank", None):
        return (
            "vLLM folds a layer of this model's latent attention into others, and would ignore an "
            f"adapter on it. {OTHER_ENGINE}"
        )
    if getattr(text, "attention_k_eq_v", False):
        return (
            "This model's keys serve as its values too, and vLLM would adapt only the keys. "
            f"{OTHER_ENGINE}"
        )
    if text.model_type in WITHOUT_LORA:
        return f"vLLM has no LoRA for a model of the type {text.model_type}. {OTHER_ENGINE}"
    return None


def obstacle_to_head_adapters(architecture: Any) -> str | None:
    """Return why vLLM cannot sample from an adapter that includes the head, with the cure."""
    text = architecture.get_text_config()
    if text.vocab_size > LARGEST_VOCABULARY or text.model_type in WITHOUT_HEAD_LAYER:
        return (
            "vLLM cannot apply an adapter to this model's head. Leave the head out of the adapter, "
            f"or use the built-in engine with {ROLLOUT}.name=hf."
        )
    return None


def lora_arguments(limits: AdapterLimits, network: Any) -> dict[str, Any]:
    """Return the engine arguments for adapters on this model, which may be on the meta device."""
    # Without this list, vLLM would also make room for adapters on embeddings and experts.
    kinds = {name.rpartition(".")[2] for name in adaptable_layers(network)}
    if obstacle_to_head_adapters(network.config):
        kinds.discard(HEAD_LAYER)
    if "shared_expert_gate" in kinds:
        # vLLM calls that layer by a second name, under which it would stay without adapters.
        kinds.add("expert_gate")
    return {
        "enable_lora": True,
        "max_loras": limits.most_at_once,
        "max_lora_rank": slot_rank(limits.max_rank),
        "lora_target_modules": sorted(kinds),
    }
