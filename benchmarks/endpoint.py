"""What an agent's turn costs the engine's process, by OpenAI's client and by `generate`."""

import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.driver import Driver, count_cpu_time, started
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
from trainer.monitoring.meter import Meter
from workers.colocated import ColocatedWorker

AGENT = Path(__file__).with_name("endpoint_agent.py")
REPLY_TOKENS, PROMPT_TOKENS, TEMPLATE_TOKENS = 16, 64, 16
EPISODES = 32
TURNS = 8
WORDS = 200  # The length of the agent's answer to each reply.
WAYS = {"conversation.generate": False, "OpenAI's client": True}


class TimedWorker(ColocatedWorker):
    """A worker that keeps apart the CPU time of its engine's `add` and `step`."""

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, settings: EngineSettings) -> None:
        super().start_engine(settings)
        assert self.generation
        self._engine_s = Meter(add=0.0, step=0.0)
        for name in self._engine_s:
            count_cpu_time(self.generation.engine, name, self._engine_s)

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


def config_of(model: str) -> Config:
    response_tokens = TURNS * (REPLY_TOKENS + TEMPLATE_TOKENS + WORDS)
    lengths = f"max_prompt_length:{PROMPT_TOKENS},max_response_length:{response_tokens}"
    return load_config(
        [
            f"{MODEL_KEYS}.path={model}",
            f"trainer={{device:{DEVICE},n_gpus_per_node:1}}",
            f"data={{train_files:none,{lengths},train_batch_size:{EPISODES}}}",
            f"{ROLLOUT}.name=vllm",
            f"{ROLLOUT}.agent={{path:'{AGENT}',max_processes:{EPISODES}}}",
        ]
    ).with_values({"has_images": False})


def measure(workers: Driver, uses_endpoint: bool) -> list[float]:
    """Run one rollout. Return a turn's CPU milliseconds to add its request, and for the rest."""
    tokenizer, episodes = roles_of(workers.config)["actor"].tokenizer(), []
    task = {
        "uses_endpoint": uses_endpoint,
        "turns": TURNS,
        "words": WORDS,
        "tokens": REPLY_TOKENS,
    }
    for number in range(EPISODES):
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
    [before] = workers.group.cpu_seconds()
    batch = workers.generator.sample(episodes, sampling, "benchmark")
    [after] = workers.group.cpu_seconds()
    assert all(
        trace.replies == TURNS and not (trace.failure or trace.branches) for trace in batch.traces
    )
    return [1000 * (after[name] - before[name]) / (EPISODES * TURNS) for name in ("add", "rest")]


def main() -> None:
    rounds: dict[str, list[list[float]]] = {way: [] for way in WAYS}
    with tempfile.TemporaryDirectory() as logs, tempfile.TemporaryDirectory() as tiny:
        actor = roles_of(config_of(MODEL))["actor"]
        write_tiny_model(actor.folder(weights=False), actor.model, Path(tiny), actor.auto_class)
        config = config_of(tiny)
        with started(config, Path(logs), TimedWorker) as workers:
            workers.generator.start_agents(service_settings(config, None))
            measure(workers, uses_endpoint=True)  # This starts the agents' processes.
            for _ in range(3):
                for way, uses_endpoint in WAYS.items():
                    rounds[way].append(measure(workers, uses_endpoint))
    for way, results in rounds.items():
        add, rest = np.median(results, axis=0)
        print(
            f"Through {way}, a turn takes {add:.2f} ms of CPU time to add the request, and "
            f"{rest:.2f} ms for all else outside the engine's steps."
        )


if __name__ == "__main__":
    main()
