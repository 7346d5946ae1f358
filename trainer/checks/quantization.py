"""Check a model that is stored quantized, or is to be loaded in 4 bits. No weights are loaded."""

from collections.abc import Iterator
from typing import Any

from config.findings import Finding
from rollout.models.experts import fused_experts
from rollout.models.files import BITSANDBYTES, quantization_of
from trainer.memory.shape import parameter_count
from workers.models.adapter_files import StoredAdapter
from workers.models.merged_adapters import descends_from_nf4, read_merged_adapters
from workers.models.nf4 import bitsandbytes
from workers.models.quantizer import quantizable_layers
from workers.roles import Role


def quantization_findings(role: Role, runs_here: bool) -> Iterator[Finding]:
    """Say what will be in 4 bits and what is dequantized. Raise if that cannot be done.

    Unless the workers run here, they may have packages that this machine lacks.
    """
    path, is_4bit = role.model.path, role.model.load_in_4bit
    stored = quantization_of(role.folder(weights=False))
    is_stored_in_4bit = stored.get("quant_method") == BITSANDBYTES
    if runs_here and (is_4bit or is_stored_in_4bit):
        bitsandbytes()
    if is_4bit:
        yield from _four_bit_findings(role, stored)
    else:
        yield from _adapter_findings(role)
    if stored and not (is_4bit and is_stored_in_4bit):
        cure = " To keep it in 4 bits, use LoRA and load_in_4bit=true." if is_stored_in_4bit else ""
        yield Finding(
            "model",
            "warn",
            f"{path} is quantized with {stored.get('quant_method')}. It is dequantized on loading, "
            f"so it takes more memory and its export is larger.{cure}",
        )


def _four_bit_findings(role: Role, stored: dict[str, Any]) -> Iterator[Finding]:
    path, network = role.model.path, role.meta_model()
    read_merged_adapters(role.folder(weights=False), network)
    layers = quantizable_layers(network, stored.get("llm_int8_skip_modules")).values()
    total = parameter_count(network)
    share = sum(layer.weight.numel() for layer in layers) / total
    text = f"{share:.0%} of the weights of {path} are held in 4 bits."
    if in_experts := sum(map(parameter_count, fused_experts(network))):
        yield Finding(
            "model",
            "warn",
            f"Only {text} Its fused experts, which have {in_experts / total:.0%}, are not "
            "quantized. To save their memory, shard them over more devices or offload them.",
        )
    else:
        yield Finding("model", "pass", text)


def _adapter_findings(role: Role) -> Iterator[Finding]:
    """Warn if a QLoRA adapter is put on the unquantized weights, as peft allows."""
    adapter = role.model.lora_adapter_path
    if not adapter or descends_from_nf4(role.folder(weights=False)):
        return
    if StoredAdapter(adapter).was_trained_in_4bit():
        yield Finding(
            "model",
            "warn",
            f"lora_adapter_path: {adapter} was trained on 4-bit weights, and gives another model "
            f"on those of {role.model.path}. For the model that was trained, set "
            "load_in_4bit=true.",
        )
