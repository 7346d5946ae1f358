"""vLLM's CPU time outside its model runner, which limits a small model's speed on a GPU."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.driver import count_cpu_time, started
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import MODEL, ROLLOUT
from rollout.engines.base import Request, Sampling
from rollout.engines.resumable import RequestChanges, ResumableRequests
from trainer.monitoring.meter import Meter

STOP_TEXTS = ("</tool_call>", "</answer>")
REQUESTS = 256
RESPONSE_TOKENS = 128


def add_ms(engine: Any, requests: list[Request]) -> float:
    """Return the milliseconds that adding one request takes."""
    start = time.thread_time()
    for request in requests:
        engine.add(request)
    seconds = time.thread_time() - start
    engine.abort([request.id for request in requests])
    return 1e3 * seconds / len(requests)


def step_ms(running: ResumableRequests, in_runner: Meter, requests: list[Request]) -> float:
    """Return a step's mean milliseconds, from the third to the last, which builds completions."""
    running.apply(RequestChanges([(request, None) for request in requests], []))
    running.step()
    running.step()
    in_runner.clear()
    start, steps = time.thread_time(), 0
    while len(running):
        running.step()
        steps += 1
    return 1e3 * (time.thread_time() - start - sum(in_runner.values())) / steps


def main() -> None:
    rng = np.random.default_rng(0)

    def requests(prompt_length: int, stop: tuple[str, ...] = ()) -> list[Request]:
        prompts = rng.integers(256, size=(REQUESTS, prompt_length)).tolist()
        return [
            Request(n, tuple(ids), Sampling(RESPONSE_TOKENS), n, stop=stop)
            for n, ids in enumerate(prompts)
        ]

    with tempfile.TemporaryDirectory() as folder:
        write_random_model(SHAPES["tiny"], Path(folder, "model"), "cpu")
        line = [
            f"{MODEL}.path={folder}/model",
            f"{ROLLOUT}={{name:vllm,max_num_seqs:{REQUESTS}}}",
            "trainer={device:cpu,launcher:local,precision:fp32,n_gpus_per_node:1}",
            f"data={{train_files:none,max_prompt_length:8192,max_response_length:{RESPONSE_TOKENS}}}",
        ]
        with started(load_config(line), Path(folder)) as workers:
            workers.generator.load()
            generation = workers.group.worker.generation
            engine, in_runner = generation.engine, Meter()
            # A GPU would do most of the model runner's work.
            [runner] = engine._engine.collective_rpc(lambda worker: worker.model_runner)
            count_cpu_time(runner, "execute_model", in_runner)
            count_cpu_time(runner, "sample_tokens", in_runner)
            running = ResumableRequests(engine, generation._tokenizer.backend.decode)
            measures = {
                "Add a request of 256 tokens": lambda: add_ms(engine, requests(256)),
                "Add a request of 8,192 tokens": lambda: add_ms(engine, requests(8192)),
                "A step": lambda: step_ms(running, in_runner, requests(16)),
                "A step with stop texts": lambda: step_ms(
                    running, in_runner, requests(16, STOP_TEXTS)
                ),
            }
            for name, measure in measures.items():
                print(
                    f"{name}: {statistics.median(measure() for _ in range(3)):.2f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main()
