"""Time Tandem's generation and plain vLLM's on the same requests, in turns."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.compile_speed import PROMPT_TOKENS, VOCABULARY
from benchmarks.driver import started
from benchmarks.machine_limit import DEVICE, PRECISION
from benchmarks.sides import ENVIRONMENT, PEER_ENVIRONMENT, tandem_overrides
from benchmarks.workloads import MODEL, PROMPTS_PER_STEP, SAMPLES_PER_PROMPT
from config.load import load_config
from rollout.batch import Array, Prompt
from rollout.engines.base import Sampling
from rollout.engines.vllm.arguments import CPU_BLOCK_TOKENS
from rollout.episodes import Episode

RESPONSE_TOKENS = 48
Generate = Callable[[Array, int], object]


@contextmanager
def tandem() -> Iterator[Generate]:
    with tempfile.TemporaryDirectory() as folder:
        config = load_config([*tandem_overrides("dense", Path(folder)), "trainer.launcher=local"])
        with started(config, Path(folder)) as workers:

            def generate(prompts: Array, tokens: int) -> object:
                groups = [Prompt(group_id, ids) for group_id, ids in enumerate(prompts)]
                episodes = [
                    Episode(prompt, sample)
                    for prompt in groups
                    for sample in range(SAMPLES_PER_PROMPT)
                ]
                return workers.generator.sample(episodes, Sampling(tokens), "benchmark")

            yield generate


@contextmanager
def plain_vllm() -> Iterator[Generate]:
    """With its own defaults, so compiled.

    It is given Tandem's precision and block size, and asked for no text.
    """
    from vllm import LLM, SamplingParams

    options = (
        {"block_size": CPU_BLOCK_TOKENS} if DEVICE == "cpu" else {"gpu_memory_utilization": 0.3}
    )
    engine = LLM(
        MODEL, dtype="bfloat16" if PRECISION == "bf16" else "float32", max_model_len=2048, **options
    )

    def generate(prompts: Array, tokens: int) -> object:
        sampling = SamplingParams(
            SAMPLES_PER_PROMPT, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False
        )
        return engine.generate(
            [{"prompt_token_ids": ids} for ids in prompts.tolist()], sampling, use_tqdm=False
        )

    yield generate


SIDES = {"Tandem": tandem, "plain vLLM": plain_vllm}


def serve(side: str, orders: Connection) -> None:
    """A process can hold only one vLLM engine, so each side has its own."""
    with SIDES[side]() as generate:
        for prompts, tokens in iter(orders.recv, None):
            start = time.perf_counter()
            generate(prompts, tokens)
            orders.send(time.perf_counter() - start)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    random = np.random.default_rng(0)
    pipes: dict[str, Connection] = {}

    def seconds(side: str, prompts: Array, tokens: int) -> float:
        pipes[side].send((prompts, tokens))
        return pipes[side].recv()

    def new_prompts() -> Array:
        return random.integers(VOCABULARY, size=(PROMPTS_PER_STEP, PROMPT_TOKENS), dtype=np.int32)

    for side in SIDES:
        start, (pipes[side], theirs) = time.perf_counter(), context.Pipe()
        with mock.patch.dict(
            os.environ, ENVIRONMENT | ({} if side == "Tandem" else PEER_ENVIRONMENT)
        ):
            context.Process(target=serve, args=(side, theirs)).start()
        theirs.close()  # Now a side that fails raises here.
        seconds(side, new_prompts(), 4)
        print(f"{side} took {time.perf_counter() - start:.0f} s to start and warm up.", flush=True)
    batches = [new_prompts() for _ in range(3)]
    rounds = [[seconds(side, prompts, RESPONSE_TOKENS) for side in SIDES] for prompts in batches]
    ours, plain = np.median(rounds, axis=0)
    print(
        f"Tandem takes {ours:.1f} s and plain vLLM {plain:.1f} s, {plain / ours:.2f} times as long."
    )
    for pipe in pipes.values():
        pipe.send(None)


if __name__ == "__main__":
    main()
