"""What each technique saves: a generation of `dense`, or an update on half of it, without it."""

import argparse
import dataclasses
import functools
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.driver import Driver, started
from benchmarks.sides import tandem_overrides
from benchmarks.workloads import MODEL, SAMPLES_PER_PROMPT, WORKLOADS, gsm8k_rows
from config.load import load_config
from config.schema import ACTOR, ROLLOUT
from rollout.batch import Batch, Prompt, row_id
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.models.files import model_folder
from rollout.tokenizer import Tokenizer
from single_controller.ray import connect
from workers.colocated import ColocatedWorker
from workers.models import head

ROUNDS = 4  # A new worker spends the first two growing its heap.
BUILTIN = f"{ROLLOUT}.name=hf"
NOTHING_KEPT = {device: dataclasses.replace(sizes, kept=0) for device, sizes in head.SIZES.items()}


@contextmanager
def workers_with(overrides: list[str], patches: dict[str, object]) -> Iterator[Driver]:
    """`patches` replace names inside the worker's process."""

    class PatchedWorker(ColocatedWorker):
        def __init__(self, has_own_process: bool = True) -> None:
            super().__init__(has_own_process)
            for target, replacement in patches.items():
                mock.patch(target, replacement).start()

    with tempfile.TemporaryDirectory() as folder:
        config = load_config([*tandem_overrides("dense", Path(folder)), *overrides])
        with started(config, Path(folder), PatchedWorker) as workers:
            yield workers


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def compare_updates(sides: dict[str, tuple[Driver, Batch]]) -> list[float]:
    """Time two sides' updates in turns, print medians of three, and return round one."""
    updates = [
        functools.partial(workers.update_actor, rows, lr=0) for workers, rows in sides.values()
    ]
    # The first round may compile, and in the second the heaps still grow.
    first, _, *rounds = [list(map(seconds_of, updates)) for _ in range(5)]
    before, after = np.median(rounds, axis=0)
    print(
        f"{' and '.join(sides)}: {before:.1f} and {after:.1f} s, {before / after:.2f} times "
        "as fast."
    )
    return first


def time_generation(episodes: list[Episode], sampling: Sampling) -> Batch:
    variants: dict[str, tuple[list[str], dict[str, object]]] = {
        "the built-in engine": ([BUILTIN], {}),
        "the built-in engine on stock attention": (
            [BUILTIN],
            {"rollout.engines.builtin.engine.use_decode_attention": id},
        ),
        "vLLM without its prefix cache": ([f"{ROLLOUT}.enable_prefix_caching=false"], {}),
        "vLLM": ([], {}),
    }
    for name, variant in variants.items():
        with workers_with(*variant) as workers:
            workers.generator.load()
            start = time.perf_counter()
            batch = workers.generator.sample(episodes, sampling, "benchmark")
            seconds = time.perf_counter() - start
            print(
                f"generation, {name}: {seconds:.1f} s, {batch.lengths.sum() / seconds:.0f} "
                "tokens/s",
                flush=True,
            )
    return batch


def compare(name: str, usual: Callable[[], object], changed: Callable[[], object]) -> None:
    """The best of alternating rounds, as a shared machine drifts by more than some savings."""
    rounds = [(seconds_of(usual), seconds_of(changed)) for _ in range(ROUNDS)]
    before, after = np.min(rounds, axis=0)
    print(
        f"update, {name}: {after:.1f} s against {before:.1f} s, {after / before:.2f} times as long",
        flush=True,
    )


def time_updates(batch: Batch) -> None:
    batch = batch.take(range(len(batch) // 2))
    batch = batch.with_columns(
        advantages=batch.spread(np.random.default_rng(0).normal(size=len(batch))).astype("f4")
    )
    apart = batch.with_columns(
        prompts={
            row: Prompt(row, batch.prompts[group_id].token_ids)
            for row, group_id in enumerate(batch.groups.tolist())
        },
        ids=np.array([row_id(row, 0) for row in range(len(batch))]),
    )
    variants: dict[str, tuple[list[str], dict[str, object]]] = {
        "nothing changed, to show the noise": ([], {}),
        "one row per micro-batch": ([f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"], {}),
        "gathering and reducing for each micro-batch": (
            [f"{ACTOR}.fsdp_config.reshard_after_forward=true"],
            {},
        ),
        "the head computing its logits twice": ([], {"workers.models.head.SIZES": NOTHING_KEPT}),
        "SDPA on short segments": ([], {"workers.attention.short.MAX_SCORES": 0}),
        "glibc's default allocator": ([], {"workers.training.reusing_freed_memory": nullcontext}),
    }

    def update(workers: Driver, rows: Batch = batch) -> Callable[[], object]:
        return functools.partial(workers.update_actor, rows, lr=0)

    with workers_with([BUILTIN], {}) as usual:
        compare("a prompt computed for each response", update(usual), update(usual, apart))
        compare(
            "a forward pass for old log-probs",
            update(usual),
            lambda: update(usual, usual.with_old_log_probs(batch))(),
        )
        for name, (overrides, patches) in variants.items():
            with workers_with([BUILTIN, *overrides], patches) as changed:
                compare(name, update(usual), update(changed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gsm8k", type=Path, help="a folder with GSM8K's train.jsonl, instead of the hub"
    )
    rows = gsm8k_rows(WORKLOADS["dense"], 1, parser.parse_args().gsm8k)
    tokenizer = Tokenizer(
        model_folder(MODEL, "The model"), load_config(tandem_overrides("dense", Path())).model
    )
    prompts = tokenizer.encode_rendered([tokenizer.render(row["prompt"]) for row in rows])
    episodes = [
        Episode(Prompt(group_id, np.array(ids, dtype=np.int32)), sample)
        for group_id, ids in enumerate(prompts)
        for sample in range(SAMPLES_PER_PROMPT)
    ]
    with connect():
        time_updates(
            time_generation(episodes, Sampling(WORKLOADS["dense"].new_tokens, tokenizer.stop_ids))
        )


if __name__ == "__main__":
    main()
