"""Whether generation goes on while tools wait: long-tailed delays, against two lower bounds."""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.driver import started
from benchmarks.machine_limit import DEVICE
from benchmarks.workloads import MODEL
from config.load import load_config
from config.schema import MODEL as MODEL_KEYS
from config.schema import ROLLOUT
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from trainer.episodes.agent_setup import service_settings

AGENT = Path(__file__).with_name("waiting_agent.py")
TURNS, EPISODES = 3, 32
# Every 12th token of the vocabulary ends a turn, so turns are short and uneven.
SAMPLING = Sampling(400, stop_ids=tuple(range(0, 49152, 12)))


def main() -> None:
    line = [
        f"{MODEL_KEYS}.path={MODEL}",
        "data.train_files=none",
        "data.max_prompt_length=32",
        f"trainer.device={DEVICE}",
        f"{ROLLOUT}.name=vllm",
        f"{ROLLOUT}.agent.path='{AGENT}'",
        "trainer.n_gpus_per_node=1",
        f"{ROLLOUT}.multi_turn.function_tool_path='{AGENT.with_name('long_tail_agent.py')}'",
        f"data.train_batch_size={EPISODES}",
    ]
    config = load_config(line)
    with tempfile.TemporaryDirectory() as logs, started(config, Path(logs)) as workers:
        workers.generator.start_agents(service_settings(config, [{"function": {"name": "wait"}}]))
        prompts = [
            Prompt(group_id, np.arange(1000 + group_id, 1020 + group_id))
            for group_id in range(EPISODES)
        ]

        def seconds(delays: np.ndarray, group_ids: Any) -> float:
            episodes = [
                Episode(
                    prompts[group_id],
                    0,
                    {"delays": delays[group_id].tolist(), "messages": [], "extra_info": {}},
                )
                for group_id in group_ids
            ]
            workers.with_old_log_probs(
                Batch.of_rows([([1], [1])])
            )  # The engine sleeps, and so forgets its cache.
            workers.generator.load()
            start = time.perf_counter()
            batch = workers.generator.sample(episodes, SAMPLING, "benchmark")
            assert not any(trace.failure or trace.faults for trace in batch.traces), batch.traces
            return time.perf_counter() - start

        tail = np.random.default_rng(0).lognormal(size=(EPISODES, TURNS - 1))
        seconds(0 * tail, [0, 1])
        pure = seconds(0 * tail, range(EPISODES))
        for median in (0.5, 2):
            slowest = seconds(median * tail, [int(tail.sum(1).argmax())])
            whole = seconds(median * tail, range(EPISODES))
            print(
                f"Median delay {median:g} s: the rollout takes {whole:.1f} s, the slowest episode "
                f"{slowest:.1f} s and generation without delays {pure:.1f} s. That is "
                f"{whole / max(slowest, pure):.2f} times the longer.",
                flush=True,
            )


if __name__ == "__main__":
    main()
