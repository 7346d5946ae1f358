"""Time `sync` and `colocate_async`, in turns, on three environments of which one is slow.

Extra arguments are passed on as overrides.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.sides import run_command, tandem_overrides
from config.schema import MODE, ROLLOUT
from trainer.data.examples import verl_row

SECONDS = {"first": 2, "second": 2, "slow": 20}
"""How long each environment's episodes wait, as they would for a tool."""
STEPS, PROMPTS = 6, 3
AGENT = """import asyncio

async def run(row, conversation):
    await conversation.generate()
    await asyncio.sleep({seconds})
"""


def step_seconds(mode: str, seed: int, overrides: list[str]) -> float:
    """Return the mean step, including the filling and emptying of the buffer."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        line = [
            *tandem_overrides("demo", folder),
            f"data={{train_batch_size:{PROMPTS},max_prompt_length:64}}",
            f"{ROLLOUT}.n=4",
            f"{MODE}={mode}",
            f"trainer={{seed:{seed},total_training_steps:{STEPS}}}",
        ]
        for environment, seconds in SECONDS.items():
            (file := folder / f"{environment}.py").write_text(AGENT.format(seconds=seconds))
            line.append(f"environments.{environment}.{ROLLOUT}.agent.path={file}")
        rows = [verl_row("hash", f"Tell me about the number {n}.", "0", index=n) for n in range(64)]
        run = run_command(["trainer.main_ppo", *line, *overrides], folder, {"train": rows}, {})
    mean = statistics.fmean(step["timing_s/step"] for step in run.steps)
    shares = sorted({round(step["source/slow/share"], 3) for step in run.steps})
    print(f"{mode}, seed {seed}: {mean:.1f} s a step. The slow one's shares: {shares}", flush=True)
    return mean


def main(overrides: list[str]) -> None:
    modes = ("sync", "colocate_async")
    rounds = [[step_seconds(mode, seed, overrides) for mode in modes] for seed in (1, 2, 3)]
    waiting, overlapping = map(statistics.median, zip(*rounds, strict=True))
    print(f"colocate_async is {waiting / overlapping:.2f} times as fast as sync.")


if __name__ == "__main__":
    main(sys.argv[1:])
