"""What the endpoint adds to a rollout: the same agent through OpenAI's client, and through `conversation.generate`."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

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
from trainer.algorithms.choice import roles_of
from trainer.episodes.agents import start_agents

AGENT = Path(__file__).with_name("endpoint_agent.py")
SAMPLING = Sampling(256)  # With no stop token, both sides generate equally many tokens.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "hf"], default="vllm")
    parser.add_argument("--episodes", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    line = [
        f"{MODEL_KEYS}.path={MODEL}",
        f"trainer={{device:{DEVICE},n_gpus_per_node:1}}",
        f"{ROLLOUT}.name={options.engine}",
    ]
    line += [
        f"data={{train_files:none,max_prompt_length:64,max_response_length:256,train_batch_size:{options.episodes}}}"
    ]
    config = load_config([*line, f"{ROLLOUT}.agent={{path:'{AGENT}',max_processes:{options.episodes}}}"])
    tokenizer = roles_of(config)["actor"].tokenizer()
    with tempfile.TemporaryDirectory() as logs, started(config, Path(logs)) as workers:
        start_agents(workers.generation, config, None)

        def seconds(uses_endpoint: bool) -> float:
            episodes = []
            for number in range(options.episodes):
                messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
                prompt = Prompt(number, np.array(tokenizer.encode_rendered([tokenizer.render(messages)])[0]))
                episodes.append(
                    Episode(prompt, 0, {"messages": messages, "extra_info": {"uses_endpoint": uses_endpoint}})
                )
            workers.training.add_old_log_probs(Batch.of_rows([([1], [1])]))  # The engine sleeps, and forgets its cache.
            workers.generation.sync_weights()
            start = time.perf_counter()
            batch = workers.generation.generate(episodes, SAMPLING, "benchmark")
            assert not any(trace.failure or trace.branches for trace in batch.traces), batch.traces
            return time.perf_counter() - start

        print(f"The first rollout, which starts the agents' processes, takes {seconds(True):.1f} s.", flush=True)
        rounds = []
        for _ in range(options.rounds):
            rounds.append((seconds(False), seconds(True)))
            print("Without and with the endpoint: {:.1f} and {:.1f} s.".format(*rounds[-1]), flush=True)
    direct, served = map(statistics.median, zip(*rounds, strict=True))
    print(f"The medians are {direct:.1f} and {served:.1f} s: the endpoint adds {served / direct - 1:.1%}.")


if __name__ == "__main__":
    main()
