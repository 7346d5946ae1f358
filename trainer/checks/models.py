"""Check that the models of a launch suit it and each other. No weights are loaded."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.findings import Finding
from config.schema import ACTOR_ROLE, REWARD_MODEL, ROLLOUT, ULYSSES, Config, ModelConfig
from rollout.models.classifier import HEAD
from rollout.models.files import ADAPTER_SETTINGS, is_available_offline, model_folder
from rollout.models.meta_model import context_window, key_heads
from rollout.models.specs import spec_of
from rollout.tokenizer import Tokenizer
from trainer.checks.experts import asks_for_experts, expert_problems
from trainer.checks.output import ParameterCounts
from trainer.memory.shape import parameter_count
from trainer.storage.resume import fingerprint
from workers.models.adapter import Adapter
from workers.models.adapter_files import StoredAdapter
from workers.models.probe import obstacles_to_packing
from workers.roles import Role, Roles, distinct_roles, loaded_roles


def model_problems(config: Config, roles: Roles, tokenizer: Tokenizer) -> Iterator[str]:
    """Yield what is wrong with the models, given the actor's tokenizer."""
    actor = roles[ACTOR_ROLE].architecture()
    text = actor.get_text_config()
    parallel = config.rollout.tensor_model_parallel_size
    heads = getattr(text, "num_attention_heads", 1)
    kv_heads = key_heads(text)
    if heads % parallel or (kv_heads % parallel and parallel % kv_heads):
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={parallel} cannot split this model's {heads} "
            f"attention heads and {kv_heads} key-value heads. Choose a divisor of both."
        )
    elif (linear_heads := getattr(text, "linear_num_key_heads", None) or 0) % parallel:
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={parallel} cannot split the {linear_heads} key "
            "heads of this model's linear attention. Choose a divisor."
        )
    for name, role in loaded_roles(roles).items():
        yield from _sequence_parallel_problems(name, role)
        if asks_for_experts(config, role):
            yield from expert_problems(config, roles, name, _meta_model(name, role))
    if config.has_several_temperatures and not _has_linear_head(roles[ACTOR_ROLE]):
        yield (
            f"This model's head has a bias or a soft cap, so all environments must share "
            f"{ROLLOUT}.temperature. Set it only for the run."
        )
    length, window = config.context_length, context_window(text)
    if window and length > window:
        limit = (
            "data.max_length"
            if config.supervised
            else "data.max_prompt_length + data.max_response_length"
        )
        # A multimodal model ignores the key at the top of its config.
        part = "" if text is actor else "text_config."
        yield (
            f"{limit} is {length} tokens, but the model's context holds {window}. Lower that, or "
            f"set actor_rollout_ref.model.override_config.{part}max_position_embeddings."
        )
    for name, role in distinct_roles(roles).items():
        if role.kind == "value":
            yield from _value_model_problems(name, role, actor, tokenizer)
        elif role.kind == "policy" and name != ACTOR_ROLE:
            yield from _vocabulary_problems(name, role, tokenizer)
        elif role.learns_to_score:
            yield from _score_head_problems(name, role)
        elif role.kind == "reward":
            yield from reward_model_problems(role)


def _sequence_parallel_problems(name: str, role: Role) -> Iterator[str]:
    ranks = role.fsdp.ulysses_sequence_parallel_size
    if ranks == 1:
        return
    text, name = role.architecture().get_text_config(), ACTOR_ROLE if role.is_copy else name
    for key in ("num_attention_heads", "linear_num_key_heads"):
        if (heads := getattr(text, key, None) or 0) % ranks:
            yield (
                f"{ULYSSES}={ranks} cannot split the {heads} attention heads of the {name}. Choose "
                "a divisor."
            )
            break
    if reason := next(obstacles_to_packing(_meta_model(name, role)), None):
        yield (
            f"{ULYSSES}={ranks} needs packing, and the {name} cannot be packed, since {reason}. "
            "Set it to 1."
        )


def _value_model_problems(name: str, role: Role, actor: Any, tokenizer: Tokenizer) -> Iterator[str]:
    architecture = role.architecture()
    vocabulary = architecture.get_text_config().vocab_size
    if vocabulary < min(len(tokenizer.backend), actor.get_text_config().vocab_size):
        yield (
            f"{role.keys.path} has a vocabulary of {vocabulary} tokens, but reads the actor's, "
            f"which has {len(tokenizer.backend)}. Choose a {name} with the same tokenizer."
        )
    if role.has_images and spec_of(actor).images and architecture.model_type != actor.model_type:
        yield (
            f"{role.keys.path} must see images as the actor does. Choose a {name} of the type "
            f"{actor.model_type}."
        )


def _vocabulary_problems(name: str, role: Role, tokenizer: Tokenizer) -> Iterator[str]:
    """Check a second policy, whose distribution is compared with the actor's token by token."""
    own_ids = role.tokenizer().backend.get_vocab()
    actor_ids = tokenizer.backend.get_vocab()
    if differing := [token for token, number in actor_ids.items() if own_ids.get(token) != number]:
        yield (
            f"{role.keys.path} numbers {len(differing):,} of the student's tokens differently, "
            f"such as {min(differing, key=actor_ids.get)!r}. Choose a {name} with the same "
            "vocabulary."
        )


def _has_linear_head(actor: Role) -> bool:
    has_cap = getattr(actor.architecture().get_text_config(), "final_logit_softcapping", None)
    return not has_cap and _meta_model(ACTOR_ROLE, actor).get_output_embeddings().bias is None


def _score_head_problems(name: str, role: Role) -> Iterator[str]:
    """Check what a reward model starts from: a language model, or a reward model like it."""
    start, labels = f"{role.keys.path}: {role.model.path}", role.architecture().num_labels
    if labels != 1:
        yield f"{start} has {labels} labels. Name a language model, or a classifier with one."
    if not hasattr(_meta_model(name, role), HEAD):
        yield (
            f"{start} is an encoder, or pools its tokens in a way of its own. Name a decoder, "
            "whose last token gives the score."
        )


def reward_model_problems(role: Role) -> Iterator[str]:
    architecture, start = role.architecture(), f"{role.keys.path}: {role.model.path}"
    classes = architecture.architectures or ()
    if any(name.endswith(("CausalLM", "LMHeadModel", "Generation")) for name in classes):
        yield (
            f"{start} writes text, and is no sequence classifier. To let it judge, serve it "
            "and set reward.judge.url."
        )
    elif architecture.num_labels != 1:
        yield f"{start} has {architecture.num_labels} labels. Name a classifier with one output."
    if not role.tokenizer().backend.chat_template:
        yield (
            f"{start} has no chat template. Set {REWARD_MODEL}.custom_chat_template to the form it "
            "was trained on."
        )


def measure(name: str, role: Role) -> ParameterCounts:
    """Count a model's parameters. Raise unless it can be built, with its adapter."""
    meta_model = _meta_model(name, role)
    total = parameter_count(meta_model)
    trained = Adapter(meta_model, role.model).parameter_count if role.model.uses_lora else total
    return ParameterCounts(total, trained)


def _meta_model(name: str, role: Role) -> Any:
    try:
        return role.meta_model()
    except UserError:
        raise
    except Exception as error:  # Each family validates its config in its own way.
        kind = "sequence classifier" if role.learns_to_score else "language model"
        raise UserError(
            f"{role.model.path} cannot be built as the {name}'s {kind}: {first_line(error):.200}"
        ) from None


def override_findings(role: Role) -> Iterator[Finding]:
    """Warn of overrides at the top of a multimodal config, which its language model ignores."""
    text = getattr(role.architecture(), "text_config", None) if role.model.override_config else None
    for name, value in role.model.override_config.items():
        if getattr(text, name, value) != value:
            yield Finding(
                "model",
                "warn",
                f"override_config.{name} does not reach the language model of {role.model.path}. "
                f"Set override_config.text_config.{name} instead.",
            )


def adapter_findings(model: ModelConfig) -> Iterator[Finding]:
    """Check an adapter's base model by its record, since two models can have equal shapes."""
    adapter = StoredAdapter(model.lora_adapter_path or "")
    base = str(adapter.settings.get("base_model_name_or_path") or model.path)
    if base == model.path:
        return
    text = f"lora_adapter_path: {adapter.folder} was trained on {base}"
    fingerprints = _fingerprint_here(base), _fingerprint_here(model.path)
    if None in fingerprints:
        if Path(base).name != Path(model.path).name:
            yield Finding("model", "warn", f"{text}. Make sure that {model.path} is that model.")
    elif len(set(fingerprints)) > 1:
        yield Finding(
            "model",
            "fail",
            f"{text}, and {model.path} has other weights. Start from that model or, if you mean "
            f"it, change base_model_name_or_path in {ADAPTER_SETTINGS}.",
        )


def _fingerprint_here(path: str) -> str | None:
    """Return the fingerprint of a model's weights, or None unless they are on this machine."""
    with suppress(UserError):
        if is_available_offline(path):
            return fingerprint(model_folder(path, "lora_adapter_path"))
    return None
