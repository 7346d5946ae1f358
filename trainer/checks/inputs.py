"""What the files that a launch line names tell, and what is installed."""

from collections.abc import Iterator

from config.errors import UserError, suggestion
from config.schema import ROLLOUT, Config
from reward.scorers import SCORERS, code, scorer_for
from rollout.engines.vllm.arguments import TEMPERATURES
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
        yield (
            f"{ROLLOUT}.name=vllm, but no build of vLLM for trainer.device={config.trainer.device} is installed. "
            f"The vllm extra has the one for GPUs. Install it, or use {ROLLOUT}.name=hf."
        )
    for key, how in ((ROLLOUT, config.rollout), (f"{ROLLOUT}.val_kwargs", config.rollout.val_kwargs)):
        if engine == "vllm" and how.temperature and not TEMPERATURES[0] <= how.temperature <= TEMPERATURES[1]:
            yield f"{key}.temperature={how.temperature:g} is outside vLLM's range. Choose from 0.01 to 2."
    if config.rollout.tensor_model_parallel_size > 1 and engine == "hf":
        yield f"The built-in engine has no tensor parallelism. Set {ROLLOUT}.tensor_model_parallel_size=1, or use vLLM."


def scorer_problems(config: Config, *prompt_sets: PromptSet) -> Iterator[str]:
    if config.reward.custom_reward_function.path:
        return
    for prompts in prompt_sets:
        for data_source, place in prompts.store.first_place_of_source.items():
            if not (scorer := scorer_for(data_source)):
                yield (
                    f"{place}: no built-in scorer serves the data_source {data_source!r}."
                    f"{suggestion(data_source, SCORERS)} Set custom_reward_function.path to score it yourself."
                )
            elif scorer is code.compute_score and not config.reward.code_execution.enable:
                yield f"{place}: the data_source {data_source!r} cannot be scored. {code.SWITCHED_OFF}"
