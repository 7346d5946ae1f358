"""Compare four clients that sample from `tandem serve` at once with four that take turns.

Each has a trained adapter of its own, and waits for one small group at a time. Extra arguments are
passed on to the server.
"""

import os
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tinker
from tinker import types

from benchmarks.machine_limit import DEVICE
from benchmarks.workloads import MODEL

CLIENTS, REQUESTS, GROUP, TOKENS, ROUNDS = 4, 2, 2, 64, 3
PROMPT_TOKENS = 32
START_TIMEOUT_S = 900


@contextmanager
def server(overrides: list[str]) -> Iterator[None]:
    """Start a server, and point this process's SDK at it."""
    os.environ["TINKER_API_KEY"] = f"tml-{secrets.token_hex(16)}"
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        settings = [f"model.path={MODEL}", "serve.port=0", f"trainer.default_local_dir={folder}"]
        settings.append(f"trainer.device={DEVICE}")
        with log.open("w") as output:
            line = [sys.executable, "-m", "trainer.serve", *settings, *overrides]
            process = subprocess.Popen(line, stdout=output, stderr=subprocess.STDOUT)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while not (found := re.search(r"TINKER_BASE_URL=(\S+)\n", log.read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"The server has not started:\n{log.read_text()}")
                time.sleep(1)
            os.environ["TINKER_BASE_URL"] = found[1]
            yield
        finally:
            process.terminate()
            process.wait()


def new_prompt() -> list[int]:
    """Return tokens that are in no cache."""
    return [100 + secrets.randbelow(100) for _ in range(PROMPT_TOKENS)]


def trained_sampler(service: tinker.ServiceClient, model: str) -> tinker.SamplingClient:
    client = service.create_lora_training_client(model).result()
    *inputs, last = new_prompt()
    columns: Any = {"target_tokens": [*inputs[1:], last], "weights": [1.0] * len(inputs)}
    datum = types.Datum(types.ModelInput.from_ints(inputs), columns)
    client.forward_backward([datum], "cross_entropy")
    client.optim_step(types.AdamParams()).result()
    return client.save_weights_and_get_sampling_client().result()


def sampled_tokens(sampler: tinker.SamplingClient) -> int:
    params, count = types.SamplingParams(max_tokens=TOKENS, stop=[]), 0
    for _ in range(REQUESTS):
        answer = sampler.sample(types.ModelInput.from_ints(new_prompt()), GROUP, params).result()
        count += sum(len(sequence.tokens) for sequence in answer.sequences)
    return count


def tokens_per_second(samplers: list[tinker.SamplingClient], at_once: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(at_once) as pool:
        rate = sum(pool.map(sampled_tokens, samplers)) / (time.perf_counter() - started)
    print(f"{at_once} at a time: {rate:.1f} tokens a second", flush=True)
    return rate


def main(overrides: list[str]) -> None:
    with server(overrides):
        [offered] = tinker.RestClient().get_server_capabilities().result().supported_models
        services = [tinker.ServiceClient() for _ in range(CLIENTS)]
        samplers = [trained_sampler(service, str(offered.model_name)) for service in services]
        tokens_per_second(samplers, CLIENTS)  # The engine loads the adapters in this round.
        rounds = [[tokens_per_second(samplers, n) for n in (1, CLIENTS)] for _ in range(ROUNDS)]
        for service in services:
            service.close("success").result()
    in_turn, at_once = map(statistics.median, zip(*rounds, strict=True))
    print(f"{at_once:.1f} against {in_turn:.1f} tokens a second: {at_once / in_turn:.2f} times.")


if __name__ == "__main__":
    main(sys.argv[1:])
