"""What recording a step costs the driver, and how large and quick a long run's group log is.

The responses are spans of Tandem's own manual, with random log-probs and scores of 0 or 1.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from config.load import load_config
from rollout.batch import Batch, objects
from tandem_internal.paths import TANDEM_ROOT
from trainer.checks.inputs import start_reward_clients
from trainer.checks.preflight import checked_inputs
from trainer.data.mixed_rows import MixedRows
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.monitoring.meter import Meter
from trainer.monitoring.recorder import Recorder
from trainer.storage.group_log import GroupLog, LoggedGroup
from trainer.storage.run_folder import RunFolder

SHAPES = [(8, 8, 16), (512, 8, 1024), (128, 16, 8192)]
"""The groups of a step, the responses of a group, and the tokens of a response."""
RANDOM = np.random.default_rng(0)


def seconds(work: Callable[[], object]) -> float:
    """Return the least processor time of three calls."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def made_up_step(rows: MixedRows, groups: int, size: int, length: int) -> Batch:
    manual = "".join(page.read_text() for page in sorted(TANDEM_ROOT.glob("docs/*.md")))
    [tokens] = np.array(rows.tokenizer.encode_rendered([manual]))
    starts = RANDOM.integers(len(tokens) - length, size=groups * size)
    responses = [tokens[start : start + length] for start in starts]
    batch = Batch.of_rows([([row // size], one) for row, one in enumerate(responses)])
    return batch.with_columns(
        prompts={key: replace(prompt, row=key) for key, prompt in batch.prompts.items()},
        texts=objects(rows.tokenizer.decode(responses)),
        scores=RANDOM.integers(2, size=len(batch)).astype(float),
        sampler_log_probs=-RANDOM.exponential(0.5, len(batch.mask)).astype(np.float32),
    )


def time_steps(folder: Path, model: str) -> None:
    row = {"prompt": "What is 1 + 1?", "reward_model": {"ground_truth": "2"}}
    (folder / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 512)
    config = load_config(
        [
            f"data={{train_files:'{folder}/rows.jsonl',train_batch_size:8}}",
            f"actor_rollout_ref={{model:{{path:'{model}'}},rollout:{{name:hf,n:8}}}}",
            "algorithm.adv_estimator=grpo",
            f"trainer={{device:cpu,default_local_dir:'{folder}'}}",
        ]
    )
    with start_reward_clients(config) as clients:
        config, rows, _ = checked_inputs(config, clients)
    recorder = Recorder(config, RunFolder(config), rows, rows)
    for step, shape in enumerate(SHAPES, start=1):
        batch = made_up_step(rows, *shape)
        writing = seconds(partial(recorder.keep_step, batch, None, (), Meter(), step))
        reading = seconds(partial(StoredEpisodes(folder).read, step))
        size = RunFolder(config).step_file("samples", step).stat().st_size
        print(f"{shape}: written in {writing:.3f} s, {size:,} bytes, read in {reading:.3f} s")


def time_log(folder: Path, steps: int = 10_000, groups: int = 512, rows: int = 50_000) -> None:
    log = GroupLog(folder)
    scores = RANDOM.random((rows, 8)) < RANDOM.random((rows, 1))
    lengths = RANDOM.integers(100, 4000, (rows, 8))
    made_up = [LoggedGroup("", row, scores[row], lengths[row]) for row in range(rows)]
    for step in range(1, steps + 1):
        log.append(step, "train", [made_up[row] for row in RANDOM.integers(rows, size=groups)])
    print(f"The log takes {log.path.stat().st_size / steps / groups:.0f} bytes a group.")
    means = seconds(partial(log.table, with_episodes=False))
    print(f"It is read in {seconds(log.table):.1f} s, or without its lists in {means:.1f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with tempfile.TemporaryDirectory() as steps, tempfile.TemporaryDirectory() as log:
        time_steps(Path(steps), model)
        time_log(Path(log))


if __name__ == "__main__":
    main()
