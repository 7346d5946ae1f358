"""What the files that a launch line names tell, and what is installed."""

from collections.abc import Iterator
from pathlib import Path

from config.errors import UserError, suggestion
from config.schema import ROLLOUT, Config
from reward.scorers import SCORERS, scorer_for
from rollout.skeleton import read_architecture
from rollout.tokenizer import Tokenizer
from rollout.vllm_arguments import TEMPERATURES
from trainer.data.files import find_files
from trainer.data.prompts import PromptSet


def engine_name(config: Config, has_vllm: bool) -> str:
    if config.rollout.name != "auto":
        return config.rollout.name
    return "vllm" if has_vllm else "hf"


def file_problems(config: Config) -> Iterator[str]:
    for key in () if config.data.custom_cls.path else ("data.train_files", "data.val_files"):
        try:
            find_files(config.value(key), key)
        except UserError as error:
            yield from error.problems


def engine_problems(config: Config, has_vllm: bool) -> Iterator[str]:
    engine = engine_name(config, has_vllm)
    if engine == "vllm" and not has_vllm:
        yield f"{ROLLOUT}.name=vllm, but vLLM is not installed. Install the vllm extra, or use {ROLLOUT}.name=hf."
    for key, how in ((ROLLOUT, config.rollout), (f"{ROLLOUT}.val_kwargs", config.rollout.val_kwargs)):
        if engine == "vllm" and how.temperature and not TEMPERATURES[0] <= how.temperature <= TEMPERATURES[1]:
            yield f"{key}.temperature={how.temperature:g} is outside vLLM's range. Choose from 0.01 to 2."
    if config.rollout.tensor_model_parallel_size > 1 and engine == "hf":
        yield f"The built-in engine has no tensor parallelism. Set {ROLLOUT}.tensor_model_parallel_size=1, or use vLLM."


def model_problems(config: Config, folders: dict[str, Path], tokenizer: Tokenizer) -> Iterator[str]:
    text = read_architecture(folders["actor"], config.model).get_text_config()
    parallel, heads = config.rollout.tensor_model_parallel_size, getattr(text, "num_attention_heads", 1)
    shared = getattr(text, "num_key_value_heads", None) or heads
    if heads % parallel or (shared % parallel and parallel % shared):
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={parallel} cannot split this model's {heads} attention heads "
            f"and {shared} key-value heads. Choose a divisor of both."
        )
    length = config.context_length
    rope = getattr(text, "rope_parameters", None) or {}
    window = getattr(text, "max_position_embeddings", length)
    if rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        window = max(window, int(rope.get("original_max_position_embeddings", window) * rope.get("factor", 1)))
    if length > window:
        yield (
            f"data.max_prompt_length + data.max_response_length is {length} tokens, but the model's context holds "
            f"{window}. Lower them, or set actor_rollout_ref.model.override_config.max_position_embeddings."
        )
    if "critic" in folders:
        vocabulary = read_architecture(folders["critic"], config.critic.model).get_text_config().vocab_size
        if vocabulary < min(len(tokenizer.backend), text.vocab_size):
            yield (
                f"critic.model.path has a vocabulary of {vocabulary} tokens, but reads the actor's, which has "
                f"{len(tokenizer.backend)}. Choose a critic with the same tokenizer."
            )


def scorer_problems(config: Config, *prompt_sets: PromptSet) -> Iterator[str]:
    if config.reward.custom_reward_function.path:
        return
    for prompts in prompt_sets:
        for data_source, place in prompts.store.first_place_of_source.items():
            if not scorer_for(data_source):
                yield (
                    f"{place}: no built-in scorer serves the data_source {data_source!r}."
                    f"{suggestion(data_source, SCORERS)} Set custom_reward_function.path to score it yourself."
                )
