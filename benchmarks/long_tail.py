"""Generated tokens per second when a few responses are long: fixed shares, dynamic dispatch and partial rollouts."""

import argparse
import functools
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.driver import Driver, started
from benchmarks.machine_limit import DEVICE
from benchmarks.workloads import MODEL
from config.load import load_config
from config.schema import MODEL as MODEL_KEYS
from config.schema import ROLLOUT, Config
from rollout.batch import SAMPLE_BITS, Batch, Prompt
from rollout.engines.settings import EngineSettings
from rollout.episodes import SingleTurnRequests
from trainer.cluster.generation_client import GenerationClient
from trainer.data.order import PromptOrder
from trainer.episodes.partial import PartialRolloutSource
from trainer.episodes.sampler import Sampler
from trainer.episodes.source import RolloutSource
from trainer.monitoring.meter import Meter

MODES = {
    "fixed shares": {},
    "dynamic dispatch": {f"{ROLLOUT}.dynamic_dispatch": True},
    "partial rollouts": {f"{ROLLOUT}.partial.enable": True},
}
PROMPT_TOKENS = 16


def length_of(group_id: int, median: int, longest: int) -> int:
    """Log-normal, and the same in every mode. The responses to one prompt are equally long."""
    return min(longest, math.ceil(median * np.random.default_rng(group_id).lognormal()))


def set_lengths(median: int, longest: int) -> None:
    """Runs on the workers, whose engines stop at no token."""
    original = SingleTurnRequests.requests

    def requests(request_source: SingleTurnRequests, may_wait: bool) -> list[Any]:
        found = original(request_source, may_wait)
        return [
            replace(one, used_tokens=one.used_tokens + longest - length_of(one.id >> SAMPLE_BITS, median, longest))
            for one in found
        ]

    SingleTurnRequests.requests = requests  # type: ignore[method-assign,assignment]


def tokens_per_second(config: Config, workers: Driver, steps: int) -> float:
    """Of the responses that the steps deliver, over the time of generation, with all that is computed again."""
    prompts = mock.MagicMock(split="train")
    prompts.prompts = lambda rows, _: [
        Prompt(group_id, np.arange(PROMPT_TOKENS) + 1000 + group_id, row) for group_id, row in rows.items()
    ]
    client = GenerationClient(workers.group, workers.generation.stop, EngineSettings.of(config, "vllm"))
    scorer = mock.Mock(add_scores=lambda batch, *_: batch.with_columns(extras={"score": batch.ids}))
    kind = PartialRolloutSource if config.rollout.partial.enable else RolloutSource
    order = PromptOrder(10**6, config.data, config.trainer)
    source = kind(Sampler(client, scorer), prompts, order, lambda episodes, *_: episodes)
    tokens, meter = 0, Meter()
    for _ in range(steps):
        # The engine sleeps and forgets its cache, as in training.
        workers.training.add_old_log_probs(Batch.of_rows([([1], [1])]))
        tokens += len(source.next(meter).token_ids)
    return tokens / meter["timing_s/gen"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"workers": 1, "steps": 6, "prompts": 8, "samples": 2, "median": 16, "longest": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--at-once", type=int, default=256, help="the sequences that an engine runs at a time")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["fixed shares", "partial rollouts"])
    options = parser.parse_args()
    line = [f"{MODEL_KEYS}.path={MODEL}", "data.train_files=none", "algorithm.adv_estimator=grpo"]
    line += [
        f"data={{train_batch_size:{options.prompts},max_prompt_length:{PROMPT_TOKENS},max_response_length:{options.longest}}}"
    ]
    line += [f"trainer={{device:{DEVICE},n_gpus_per_node:{options.workers},total_training_steps:{options.steps}}}"]
    line += [f"{ROLLOUT}={{name:vllm,n:{options.samples},ignore_eos:true,max_num_seqs:{options.at_once}}}"]
    config = load_config(line)
    with tempfile.TemporaryDirectory() as logs, started(config, Path(logs)) as workers:
        workers.group.load_plugins(functools.partial(set_lengths, options.median, options.longest))
        tokens_per_second(config.with_values({"data.train_batch_size": 1}), workers, 1)
        for mode in options.modes:
            speed = tokens_per_second(config.with_values(MODES[mode]), workers, options.steps)
            print(f"{mode}: {speed:.0f} tokens a second", flush=True)


if __name__ == "__main__":
    main()
