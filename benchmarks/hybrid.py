"""Time a small Qwen3.5's update on `long-prompt`: packed, and row by row on stock layers."""

import tempfile
from pathlib import Path

import transformers as tf

from benchmarks.compile_speed import RESPONSE_LENGTHS
from benchmarks.machine_limit import DEVICE
from benchmarks.random_model import random_batch, write_random_model
from benchmarks.techniques import BUILTIN, compare_updates, workers_with
from benchmarks.workloads import SAMPLES_PER_PROMPT
from config.schema import MODEL
from single_controller.ray import connect

PROMPT_TOKENS = 670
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
    batch = random_batch(
        ARCHITECTURE.vocab_size, 1, SAMPLES_PER_PROMPT, PROMPT_TOKENS, RESPONSE_LENGTHS
    )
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
            compare_updates({"One row at a time": (by_row, batch), "packed": (packed, batch)})


if __name__ == "__main__":
    main()
