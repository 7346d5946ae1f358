"""Whether the models of a launch suit it and each other. No weights are loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from config.errors import UserError, first_line
from config.findings import Finding
from config.schema import DISTILLATION, REWARD_MODEL, ROLLOUT, ULYSSES, Config, ModelConfig
from rollout.models.families import FAMILIES
from rollout.models.files import is_available_offline, model_folder
from rollout.models.meta_model import build_meta_model, context_window, read_architecture
from rollout.tokenizer import Tokenizer
from trainer.checks.output import Size
from trainer.models import NamedModel, all_models
from trainer.storage.resume import fingerprint
from workers.models.adapter import Adapter
from workers.models.adapter_files import SETTINGS_FILE, StoredAdapter
from workers.models.probe import obstacles_to_packing


def model_problems(config: Config, folders: dict[str, Path], tokenizer: Tokenizer) -> Iterator[str]:
    text = read_architecture(folders["actor"], config.model).get_text_config()
    parallel, heads = config.rollout.tensor_model_parallel_size, getattr(text, "num_attention_heads", 1)
    shared = getattr(text, "num_key_value_heads", None) or heads
    if heads % parallel or (shared % parallel and parallel % shared):
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={parallel} cannot split this model's {heads} attention heads "
            f"and {shared} key-value heads. Choose a divisor of both."
        )
    for role, model in all_models(config).items():
        own = read_architecture(folders[role], model.settings).get_text_config()
        users = [role, "ref"] if role == "actor" else [role]
        for ranks in {config.fsdp_of(user).ulysses_sequence_parallel_size for user in users} - {1}:
            if (count := getattr(own, "num_attention_heads", 1)) % ranks:
                yield f"{ULYSSES}={ranks} cannot split the {count} attention heads of the {role}. Choose a divisor."
            if reason := next(obstacles_to_packing(_meta_model(role, model, folders[role])), None):
                yield f"{ULYSSES}={ranks} needs packing, and the {role} cannot be packed, since {reason}. Set it to 1."
    length = config.context_length
    if length > (window := context_window(text) or length):
        limit = "data.max_length" if config.supervised else "data.max_prompt_length + data.max_response_length"
        yield (
            f"{limit} is {length} tokens, but the model's context holds {window}. Lower that, or set "
            "actor_rollout_ref.model.override_config.max_position_embeddings."
        )
    if "critic" in folders:
        vocabulary = read_architecture(folders["critic"], config.critic.model).get_text_config().vocab_size
        if vocabulary < min(len(tokenizer.backend), text.vocab_size):
            yield (
                f"critic.model.path has a vocabulary of {vocabulary} tokens, but reads the actor's, which has "
                f"{len(tokenizer.backend)}. Choose a critic with the same tokenizer."
            )
        kind = read_architecture(folders["actor"], config.model).model_type
        if kind in FAMILIES and read_architecture(folders["critic"], config.critic.model).model_type != kind:
            yield f"critic.model.path must see images as the actor does. Choose a critic of the type {kind}."
    if "teacher" in folders:
        theirs, ours = (
            Tokenizer(folders["teacher"], config.teacher_model).backend.get_vocab(),
            tokenizer.backend.get_vocab(),
        )
        if foreign := sorted((number, token) for token, number in ours.items() if theirs.get(token) != number):
            yield (
                f"{DISTILLATION}.teacher_path numbers {len(foreign):,} of the student's tokens differently, such as "
                f"{foreign[0][1]!r}. Choose a teacher with the same vocabulary."
            )
    if "reward" in folders:
        yield from _reward_model_problems(config, folders["reward"])


def _reward_model_problems(config: Config, folder: Path) -> Iterator[str]:
    model = config.reward.reward_model.model
    architecture, start = read_architecture(folder, model), f"{REWARD_MODEL}.model_path: {model.path}"
    if any(name.endswith(("CausalLM", "LMHeadModel", "Generation")) for name in architecture.architectures or ()):
        yield f"{start} writes text, and is no sequence classifier. To let it judge, see examples/judge."
    elif architecture.num_labels != 1:
        yield f"{start} has {architecture.num_labels} labels. Name a classifier with one output."
    if not Tokenizer(folder, model).backend.chat_template:
        yield f"{start} has no chat template. Set {REWARD_MODEL}.custom_chat_template to the form it was trained on."


def measure(role: str, model: NamedModel, folder: Path) -> Size:
    """Raises unless the model can be built, with its adapter."""
    settings, meta_model = model.settings, _meta_model(role, model, folder)
    parameters = sum(parameter.numel() for parameter in meta_model.parameters())
    return Size(parameters, Adapter(meta_model, settings).parameter_count if settings.uses_lora else parameters)


def _meta_model(role: str, model: NamedModel, folder: Path) -> Any:
    settings, architecture = model.settings, read_architecture(folder, model.settings)
    try:
        return build_meta_model(architecture, torch.float32, settings.trust_remote_code, model.kind)
    except Exception as error:  # Each family validates its config in its own way.
        raise UserError(
            f"{settings.path} cannot be built as the {role}'s language model: {first_line(error):.200}"
        ) from None


def adapter_findings(model: ModelConfig) -> Iterator[Finding]:
    """Two models of one family can have the same shapes, so only the adapter's own record tells them apart."""
    adapter = StoredAdapter(model.lora_adapter_path or "")
    base = str(adapter.settings.get("base_model_name_or_path") or model.path)
    if base == model.path:
        return
    text = f"lora_adapter_path: {adapter.folder} was trained on {base}"
    if all(map(_has_weights_here, (base, model.path))):
        if len({fingerprint(model_folder(path, "lora_adapter_path")) for path in (base, model.path)}) > 1:
            fix = f"Start from that model or, if you mean it, change base_model_name_or_path in {SETTINGS_FILE}."
            yield Finding("model", "fail", f"{text}, and {model.path} has other weights. {fix}")
    elif Path(base).name != Path(model.path).name:
        yield Finding("model", "warn", f"{text}. Make sure that {model.path} is that model.")


def _has_weights_here(path: str) -> bool:
    try:
        return is_available_offline(path) and bool(model_folder(path, "lora_adapter_path"))
    except (UserError, ValueError):  # The second is the hub's, for a path that is no id.
        return False
