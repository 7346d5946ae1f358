"""Prove before step 1 that the engine samples from the model that the trainer holds."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from config.errors import RunError, StopError
from config.log import log
from config.schema import MODEL, ROLLOUT, Config
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from trainer.cluster.start import Workers
from trainer.data.encoding import truncate
from trainer.data.prompts import PromptSet

QUESTION = "Tell me a story about a number."
PROMPT_TOKENS, NEW_TOKENS, SAMPLES = 96, 16, 4
ROWS_SEARCHED_FOR_AN_IMAGE = 16
# These are the mean gaps in log-probs that the precision explains. Wrong weights give 0.5 and more.
FP32_GAP, BF16_GAP, QUANTIZED_GAP = 0.01, 0.15, 0.4
# The mean of one response varies more than that of all. It shows a fault that only one replica has.
ONE_RESPONSE = 4


def explained_gap(config: Config, is_fp32: bool) -> float:
    """Return the largest mean gap in log-probs that rounding explains."""
    options = config.rollout.engine_kwargs.vllm
    gap = FP32_GAP if is_fp32 and "dtype" not in options else BF16_GAP
    has_quantized_cache = options.get("kv_cache_dtype", "auto") != "auto"
    if config.rollout.quantization or options.get("quantization") or has_quantized_cache:
        gap = QUANTIZED_GAP
    temperatures = (own.rollout.temperature for own in config.by_environment.values())
    return gap / min(*temperatures, config.rollout.temperature, 1)


def check_engine(workers: Workers, rows: PromptSet) -> None:
    """Compare the engine and the trainer on a run's prompts, before any agent is started."""
    if workers.generator and len(rows) and workers.config.trainer.model_check != "skip":
        compare_engine(workers, _prompts(rows, workers.config.context_length))


def compare_engine(workers: Workers, prompts: list[Prompt]) -> None:
    """Let every replica sample a few tokens, and the trainer score them."""
    config, generator, models = workers.config.widest, workers.generator, workers.models
    if not (generator and models) or config.trainer.model_check == "skip":
        return
    text, *with_image = prompts
    episodes = [Episode(text, sample) for sample in range(max(SAMPLES, generator.replica_count))]
    episodes += [Episode(prompt, 0) for prompt in with_image]
    tokens = min(NEW_TOKENS, config.data.max_response_length)
    sampling = Sampling(
        tokens, temperature=config.rollout.temperature, context_length=config.context_length
    )
    samplings = [sampling]
    if config.rollout.is_truncated:
        # This proves the kept sets. Alone it would miss wrong weights, as a set of one has no gap.
        samplings.append(
            replace(sampling, top_p=config.rollout.top_p, top_k=max(config.rollout.top_k, 0))
        )
    limit, means = explained_gap(config, models.actor.info.is_fp32), []
    for sampling in samplings:
        batch = generator.sample(episodes, sampling, "check", name="checking the engine")
        batch = models.actor.forward(batch, old_log_probs="log_probs")
        gaps = np.abs(batch.old_log_probs - batch.sampler_log_probs)
        by_row = batch.row_sums(gaps) / batch.lengths
        if not (gaps.mean() <= limit and by_row.max() <= ONE_RESPONSE * limit):
            break
        means.append(gaps.mean())
    else:
        log.info("The engine's log-probs are the trainer's, to within %.2g on average.", max(means))
        return
    cause = _likely_cause(config, generator.settings.name, batch, by_row > limit)
    if means:
        cause = (
            f"They agree without {ROLLOUT}.top_p and top_k. Turn those off, and report the fault."
        )
    report = (
        "The engine does not sample from the trainer's model: their log-probs of the same tokens "
        f"differ by {gaps.mean():.2g} on average and by {by_row.max():.2g} in one response, and "
        f"rounding explains {limit:.2g}. {cause}"
    )
    if config.trainer.model_check == "stop":
        raise RunError(f"{report} To train regardless, set trainer.model_check=warn.")
    log.warning("warning: %s", report)


def _prompts(rows: PromptSet, context_length: int) -> list[Prompt]:
    """Return a short prompt of text and, if the data has images, one of its prompts with one."""
    question = rows[0]._replace(
        messages=[{"role": "user", "content": QUESTION}], images=(), uses_tools=False
    )
    ids = truncate(
        rows.encoder.encode([question])[0], min(PROMPT_TOKENS, context_length // 2), "middle"
    )
    prompts = [Prompt(0, np.array(ids, dtype=np.int32))]
    for row in range(min(len(rows), ROWS_SEARCHED_FOR_AN_IMAGE) if rows.store.has_images else 0):
        with suppress(StopError):  # A bad row is reported when its turn comes.
            if rows[row].images:
                return [*prompts, *rows.prompts({1: row}, [rows[row]])]
    return prompts


def _likely_cause(config: Config, engine: str, batch: Batch, is_off: np.ndarray) -> str:
    other_engine = (
        f"Try {ROLLOUT}.name={'hf' if engine == 'vllm' else 'vllm'}, and report the model."
    )
    has_image = np.array(
        [bool(batch.prompts[group].image_inputs) for group in batch.groups.tolist()]
    )
    if not is_off[~has_image].any():
        return (
            "They agree on text, so the engine probably reads this model's images in another way. "
            f"{other_engine}"
        )
    given = {
        f"{ROLLOUT}.engine_kwargs.vllm": engine == "vllm" and config.rollout.engine_kwargs.vllm,
        f"{MODEL}.override_config": config.model.override_config,
    }
    if keys := [key for key, value in given.items() if value]:
        return (
            f"The likely cause is {' or '.join(keys)}, which may act on one side only. Try without."
        )
    return (
        "Probably the weight sync loses a tensor, or the engine computes this model in another "
        f"way. {other_engine}"
    )
