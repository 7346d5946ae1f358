"""Time the demo's GRPO step in a loop on `tandem.Session`, and in `trainer.main_ppo`, in turn.

A step's work depends on its samples, so both sides do the same: every response has 16 tokens, and
every group has signal. Arguments are passed on to both as settings.
"""

import runpy
import statistics
import sys
import tempfile
import time
import zlib
from pathlib import Path

import tandem
from benchmarks.machine_limit import DEVICE
from config.schema import ROLLOUT

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples/session/grpo.py"))
PROMPTS, GROUP_SIZE, MAX_TOKENS = (EXAMPLE[key] for key in ("PROMPTS", "GROUP_SIZE", "MAX_TOKENS"))
STEPS, ROUNDS = 4, 3
QUESTIONS = [EXAMPLE["problem"]()[0] for _ in range(STEPS * PROMPTS)]


def arbitrary(solution_str: str) -> float:
    return zlib.crc32(solution_str.encode()) / 2**32


def session_steps(settings: list[str]) -> list[float]:
    seconds = []
    with tandem.Session([*EXAMPLE["SETTINGS"], *settings]) as session:
        for step in range(STEPS):
            start = time.perf_counter()
            futures = [
                session.sample(question, GROUP_SIZE, max_tokens=MAX_TOKENS, stop_ids=[])
                for question in QUESTIONS[step * PROMPTS :][:PROMPTS]
            ]
            groups = [future.result() for future in futures]
            rewards = [[arbitrary(sample.text) for sample in group] for group in groups]
            EXAMPLE["learn"](session, groups, rewards)
            seconds.append(time.perf_counter() - start)
    return seconds


def trainer_steps(settings: list[str]) -> list[float]:
    line = ["--config-name=demo", f"{ROLLOUT}.ignore_eos=true", "data.val_files=[]"]
    line += [f"trainer={{total_training_steps:{STEPS},save_freq:0}}", *settings]
    rows = [{"prompt": question, "answer": ""} for question in QUESTIONS]
    result = tandem.train(line, train_data=rows, rewards=[arbitrary])
    return [step["timing_s/step"] for step in result.metrics]


def main() -> None:
    sides = {"tandem.Session": session_steps, "trainer.main_ppo": trainer_steps}
    medians: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, steps in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                own = [f"trainer.device={DEVICE}", f"trainer.default_local_dir={folder}"]
                medians[name].append(statistics.median(steps([*own, *sys.argv[1:]])[1:]))
    for name, times in medians.items():
        by_round = ", ".join(f"{seconds:.2f}" for seconds in times)
        print(f"{name}: {statistics.median(times):.2f} s a step ({by_round})")


if __name__ == "__main__":
    main()
