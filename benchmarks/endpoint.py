"""What an agent's turn costs the engine's process, by OpenAI's client and by `generate`."""

import argparse
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.driver import Driver, started
from benchmarks.machine_limit import DEVICE
from benchmarks.workloads import MODEL
from config.load import load_config
from config.schema import MODEL as MODEL_KEYS
from config.schema import ROLLOUT, Config
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from rollout.models.tiny_model import write_tiny_model
from single_controller.base import Dispatch, register
from trainer.algorithms.registry import roles_of
from trainer.episodes.agent_setup import service_settings
from workers.colocated import ColocatedWorker

AGENT = Path(__file__).with_name("endpoint_agent.py")
REPLY_TOKENS, PROMPT_TOKENS, TEMPLATE_TOKENS = 16, 64, 16
WAYS = {"conversation.generate": False, "OpenAI's client": True}


class TimedWorker(ColocatedWorker):
    """A worker that keeps apart the CPU time of its engine's `add` and `step`."""

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, settings: EngineSettings) -> None:
        super().start_engine(settings)
        assert self.generation
        self._engine_s = {"add": 0.0, "step": 0.0}
        for name in self._engine_s:
            setattr(
                self.generation.engine,
                name,
                self._timed(name, getattr(self.generation.engine, name)),
            )

    @register(Dispatch.ONE_TO_ALL)
    def cpu_seconds(self) -> dict[str, float]:
        """Return the CPU time so far of the threads that share the GIL, by what they did."""
        clocks = [
            time.pthread_getcpuclockid(thread.ident)
            for thread in threading.enumerate()
            if thread.ident
        ]
        return {
            **self._engine_s,
            "rest": sum(map(time.clock_gettime, clocks)) - sum(self._engine_s.values()),
        }

    def _timed(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            start, result = time.thread_time(), method(*arguments)
            self._engine_s[name] += time.thread_time() - start
            return result

        return timed


def config_of(options: argparse.Namespace, model: str) -> Config:
    response_tokens = options.turns * (REPLY_TOKENS + TEMPLATE_TOKENS + options.words)
    lengths = f"max_prompt_length:{PROMPT_TOKENS},max_response_length:{response_tokens}"
    return load_config(
        [
            f"{MODEL_KEYS}.path={model}",
            f"trainer={{device:{DEVICE},n_gpus_per_node:1}}",
            f"data={{train_files:none,{lengths},train_batch_size:{options.episodes}}}",
            f"{ROLLOUT}.name={options.engine}",
            f"{ROLLOUT}.agent={{path:'{AGENT}',max_processes:{options.episodes}}}",
        ]
    ).with_values({"has_images": False})


def measure(workers: Driver, options: argparse.Namespace, uses_endpoint: bool) -> dict[str, float]:
    """Run one rollout.

    Return its seconds, and the CPU milliseconds of the engine's process for each turn.
    """
    tokenizer, episodes = roles_of(workers.config)["actor"].tokenizer(), []
    task = {
        "uses_endpoint": uses_endpoint,
        "turns": options.turns,
        "words": options.words,
        "tokens": REPLY_TOKENS,
    }
    for number in range(options.episodes):
        messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
        prompt = Prompt(
            number, np.array(tokenizer.encode_rendered([tokenizer.render(messages)])[0])
        )
        episodes.append(Episode(prompt, 0, {"messages": messages, "extra_info": task}))
    # With no stop token, all replies are equally long.
    sampling = Sampling(workers.config.data.max_response_length)
    # The engine sleeps, and forgets its cache.
    workers.with_old_log_probs(Batch.of_rows([([1], [1])]))
    workers.generator.load()
    [before], start = workers.group.cpu_seconds(), time.perf_counter()
    batch = workers.generator.sample(episodes, sampling, "benchmark")
    seconds, [after] = time.perf_counter() - start, workers.group.cpu_seconds()
    assert all(
        trace.replies == options.turns and not (trace.failure or trace.branches)
        for trace in batch.traces
    )
    turns = options.episodes * options.turns
    return {"seconds": seconds} | {
        name: 1000 * (after[name] - before[name]) / turns for name in after
    }


def described(figures: dict[str, float]) -> str:
    return (
        "{seconds:.1f} s. CPU time of the engine's process in a turn: {step:.2f} ms in its steps, "
        "{add:.2f} ms to add the request, and {rest:.2f} ms for all else."
    ).format(**figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "hf"], default="vllm")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument(
        "--words", type=int, default=2, help="the length of the agent's answer to each reply"
    )
    parser.add_argument(
        "--tiny", action="store_true", help="use a tiny random model with the same tokenizer"
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rounds: dict[str, list[dict[str, float]]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as tiny:
        config = config_of(options, MODEL)
        if options.tiny:
            actor = roles_of(config)["actor"]
            write_tiny_model(actor.folder(weights=False), actor.model, Path(tiny), actor.auto_class)
            config = config_of(options, tiny)
        with started(config, Path(logs), TimedWorker) as workers:
            workers.generator.start_agents(service_settings(config, None))
            first = measure(workers, options, uses_endpoint=True)
            print(
                f"The first rollout, which starts the agents' processes: {described(first)}",
                flush=True,
            )
            for _ in range(options.rounds):
                for way, uses_endpoint in WAYS.items():
                    rounds[way].append(measure(workers, options, uses_endpoint))
                    print(f"Through {way}: {described(rounds[way][-1])}", flush=True)
    for way, results in rounds.items():
        medians = {name: statistics.median(result[name] for result in results) for name in first}
        print(f"The medians through {way}: {described(medians)}")


if __name__ == "__main__":
    main()
