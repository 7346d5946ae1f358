"""What vLLM's LoRA support can do with a model, and the arguments that switch it on."""

from typing import Any

from rollout.engines.settings import AdapterLimits
from rollout.models.linear_layers import HEAD_LAYER, adaptable_layers

SLOT_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
LARGEST_VOCABULARY = 258048


def slot_rank(max_rank: int) -> int:
    """Return the rank for which vLLM makes room, which it takes from a short list."""
    return next((rank for rank in SLOT_RANKS if rank >= max_rank), max_rank)


def lora_arguments(limits: AdapterLimits, network: Any) -> dict[str, Any]:
    """Return the engine arguments for adapters on this model, which may be on the meta device."""
    # Without this list, vLLM would also make room for adapters on embeddings and experts.
    kinds = {name.rpartition(".")[2] for name in adaptable_layers(network)}
    if network.config.get_text_config().vocab_size > LARGEST_VOCABULARY:
        kinds.discard(HEAD_LAYER)
    return {
        "enable_lora": True,
        "max_loras": limits.most_at_once,
        "max_lora_rank": slot_rank(limits.max_rank),
        "lora_target_modules": sorted(kinds),
    }
