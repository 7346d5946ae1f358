"""vLLM's CPU time outside its model runner, which limits a small model's speed on a GPU."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.driver import started
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import MODEL, ROLLOUT
from rollout.engines.base import Request, Sampling
from rollout.engines.resumable import RequestChanges, ResumableRequests

STOP_TEXTS = ("</tool_call>", "</answer>")


class RunnerClock:
    """The CPU time spent in vLLM's model runner, most of whose work a GPU would do."""

    def __init__(self, engine: Any) -> None:
        self.seconds = 0.0
        [runner] = engine._engine.collective_rpc(lambda worker: worker.model_runner)
        runner.execute_model, runner.sample_tokens = map(
            self._timed, (runner.execute_model, runner.sample_tokens)
        )

    def outside(self) -> float:
        """Return this thread's CPU time so far, less the runner's."""
        return time.thread_time() - self.seconds

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **options: Any) -> Any:
            start = time.thread_time()
            result = function(*args, **options)
            self.seconds += time.thread_time() - start
            return result

        return timed


def add_ms(engine: Any, requests: list[Request]) -> float:
    """Return the milliseconds that adding one request takes."""
    start = time.thread_time()
    for request in requests:
        engine.add(request)
    seconds = time.thread_time() - start
    engine.abort([request.id for request in requests])
    return 1e3 * seconds / len(requests)


def step_ms(running: ResumableRequests, clock: RunnerClock, requests: list[Request]) -> float:
    """Return a step's mean milliseconds, from the third to the last, which builds completions."""
    running.apply(RequestChanges([(request, None) for request in requests], []))
    running.step()
    running.step()
    start, steps = clock.outside(), 0
    while len(running):
        running.step()
        steps += 1
    return 1e3 * (clock.outside() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128, help="the length of each response")
    parser.add_argument("--rounds", type=int, default=3)
    options, rng = parser.parse_args(), np.random.default_rng(0)

    def requests(prompt_length: int, stop: tuple[str, ...] = ()) -> list[Request]:
        prompts = rng.integers(256, size=(options.requests, prompt_length)).tolist()
        return [
            Request(n, tuple(ids), Sampling(options.tokens), n, stop=stop)
            for n, ids in enumerate(prompts)
        ]

    with tempfile.TemporaryDirectory() as folder:
        write_random_model(SHAPES["tiny"], Path(folder, "model"), "cpu")
        line = [
            f"{MODEL}.path={folder}/model",
            f"{ROLLOUT}={{name:vllm,max_num_seqs:{options.requests}}}",
            "trainer={device:cpu,launcher:local,precision:fp32,n_gpus_per_node:1}",
            f"data={{train_files:none,max_prompt_length:8192,max_response_length:{options.tokens}}}",
        ]
        with started(load_config(line), Path(folder)) as workers:
            workers.generator.load()
            generation = workers.group.worker.generation
            engine, clock = generation.engine, RunnerClock(generation.engine)
            running = ResumableRequests(engine, generation._tokenizer.backend.decode)
            measures = {
                "Add a request of 256 tokens": lambda: add_ms(engine, requests(256)),
                "Add a request of 8,192 tokens": lambda: add_ms(engine, requests(8192)),
                "A step": lambda: step_ms(running, clock, requests(16)),
                "A step with stop texts": lambda: step_ms(running, clock, requests(16, STOP_TEXTS)),
            }
            for name, measure in measures.items():
                print(
                    f"{name}: {statistics.median(measure() for _ in range(options.rounds)):.2f} ms",
                    flush=True,
                )


if __name__ == "__main__":
    main()
