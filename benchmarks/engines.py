"""Time the generation of one `dense` step on the built-in engine and on vLLM."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.driver import started
from benchmarks.sides import tandem_overrides
from benchmarks.workloads import MODEL, SAMPLES_PER_PROMPT, WORKLOADS, gsm8k_rows
from config.load import load_config
from config.schema import ROLLOUT
from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.models.files import model_folder
from rollout.tokenizer import Tokenizer
from single_controller.ray import connect

WORKLOAD = "dense"
ENGINES = {"hf": "the built-in engine", "vllm": "vLLM"}


def tokens_per_second(engine: str, episodes: list[Episode], sampling: Sampling) -> float:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        config = load_config([*tandem_overrides(WORKLOAD, folder), f"{ROLLOUT}.name={engine}"])
        with started(config, folder) as workers:
            workers.generator.load()
            start = time.perf_counter()
            batch = workers.generator.sample(episodes, sampling, "benchmark")
            return batch.lengths.sum() / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gsm8k", type=Path, help="a folder with GSM8K's train.jsonl, instead of the hub"
    )
    rows = gsm8k_rows(WORKLOADS[WORKLOAD], 1, parser.parse_args().gsm8k)
    config = load_config(tandem_overrides(WORKLOAD, Path()))
    tokenizer = Tokenizer(model_folder(MODEL, "The model"), config.model)
    prompts = tokenizer.encode_rendered([tokenizer.render(row["prompt"]) for row in rows])
    episodes = [
        Episode(Prompt(group_id, np.array(ids, dtype=np.int32)), sample)
        for group_id, ids in enumerate(prompts)
        for sample in range(SAMPLES_PER_PROMPT)
    ]
    sampling = Sampling(WORKLOADS[WORKLOAD].new_tokens, tokenizer.stop_ids)
    with connect():
        for engine, name in ENGINES.items():
            rate = tokens_per_second(engine, episodes, sampling)
            print(f"{name}: {rate:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
