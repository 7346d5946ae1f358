"""Time a small Qwen3.5's update on `long-prompt`: packed, and row by row on stock layers."""

import argparse
import functools
import statistics
import tempfile
from pathlib import Path

import transformers as tf

from benchmarks.compile_speed import random_batch
from benchmarks.machine_limit import DEVICE
from benchmarks.random_model import write_random_model
from benchmarks.techniques import BUILTIN, seconds_of, workers_with
from config.schema import MODEL
from single_controller.ray import connect

# This is Qwen3.5-0.8B at half its width and a third of its depth, with a small vocabulary.
ARCHITECTURE = tf.Qwen3_5TextConfig(
    vocab_size=16384,
    hidden_size=512,
    intermediate_size=1792,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=1,
    linear_num_key_heads=8,
    linear_num_value_heads=8,
    tie_word_embeddings=True,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=1, help="a step of the workload has 8")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    batch = random_batch("long-prompt", options.prompts, ARCHITECTURE.vocab_size)
    unpacked: dict[str, object] = {
        "workers.models.sharded_model.enable_packing": lambda *_: "it is turned off"
    }
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(ARCHITECTURE, Path(folder, "model"), DEVICE)
        overrides = [BUILTIN, f"{MODEL}.path={model}", "data.max_prompt_length=1024"]
        with (
            connect(),
            workers_with(overrides, unpacked) as by_row,
            workers_with(overrides, {}) as packed,
        ):
            updates = [
                functools.partial(workers.update_actor, batch, lr=0) for workers in (by_row, packed)
            ]
            # The first warms up.
            _, *rounds = [list(map(seconds_of, updates)) for _ in range(options.rounds + 1)]
    before, after = map(statistics.median, zip(*rounds, strict=True))
    print(
        "One row at a time and packed, by round:",
        ", ".join(f"{one:.1f} and {other:.1f} s" for one, other in rounds),
    )
    print(f"The medians are {before:.1f} and {after:.1f} s: {before / after:.2f} times as fast.")


if __name__ == "__main__":
    main()
