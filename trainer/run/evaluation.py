"""Sample a model on the validation rows, write every sample, and say how many were right."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import RunError, UserError, one_line, printable
from config.log import log
from config.schema import ACTOR, MODE, REWARD_MODEL, ROLLOUT, Config
from config.show import without_secrets
from reward.client import RewardClient
from rollout.batch import Array, Batch, Finish
from trainer.algorithms.registry import roles_of
from trainer.checks.preflight import checked_inputs
from trainer.cluster.generator import Generator
from trainer.cluster.start import start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar
from trainer.data.prompts import PromptSet, has_images
from trainer.episodes.environment import Environment, start_environment
from trainer.episodes.failed_episodes import KIND, UNSAMPLED
from trainer.evaluation.pass_at_k import are_right, pass_at_k, sizes_of_k
from trainer.evaluation.validation import in_parts
from trainer.memory.plan import GPU_MEMORY_UTILIZATION
from trainer.monitoring.dumps import Record, records, write_lines
from trainer.monitoring.meter import Meter
from trainer.plugins import with_plugins
from trainer.storage.atomic import write_atomically
from trainer.storage.job_paths import with_persistent_paths

FORMAT = 2
SAMPLES, RESULTS = "samples.jsonl", "results.json"
# Each part is written before the next begins. A smaller one would leave the engines idle more
# often.
SAMPLES_PER_WORKER = 4096
# With no models on the device, the engine can take more of it.
ENGINE_ONLY_UTILIZATION = 0.85
Outcome = tuple[bool, bool, bool]
"""An outcome says whether a sample was right, was cut at the length limit, and has failed."""


def evaluate(config: Config, out: Path, right_from: float) -> None:
    """Evaluate into the folder `out`.

    A sample is right if its `acc`, or else its score, is at least `right_from`.
    """
    engine_only = {
        "trainer.default_local_dir": str(out),
        # An algorithm that needs no scores would let rows without a ground truth pass, and score 0.
        "algorithm.name": None,
        "distillation.enabled": False,
        f"{ACTOR}.policy_loss.loss_mode": "vanilla",
        MODE: "sync",  # Nothing trains, so the engines take the trainer's devices.
        f"{ROLLOUT}.nnodes": 0,
        f"{ROLLOUT}.free_cache_engine": False,
        GPU_MEMORY_UTILIZATION: config.value(GPU_MEMORY_UTILIZATION) or ENGINE_ONLY_UTILIZATION,
    }
    config = with_plugins(with_persistent_paths(config.with_values(engine_only)))
    out = config.trainer.run_folder
    if (out / SAMPLES).exists():
        raise UserError(f"{out} holds an evaluation already. Name another folder with --out.")
    with StopSignals().handled(), RewardClient(config.reward) as reward_client:
        _, prompts = checked_inputs(config, reward_client)
        config = config.with_values({"has_images": has_images(config, prompts)})
        if "model" in prompts.store.styles and not config.reward.reward_model.url:
            raise UserError(
                f"Some rows are scored by {REWARD_MODEL}, and only the engine is loaded here. Give "
                "the same overrides and trainer.val_only=true to `python -m trainer.main_ppo`, or "
                f"serve the model and set {REWARD_MODEL}.url."
            )
        model = roles_of(config)["actor"].folder()  # This downloads it once, and not on every rank.
        with start_workers(config, None, out / "logs") as workers:
            assert workers.generator
            environment = start_environment(workers, prompts, reward_client)
            environment = environment.for_evaluation(prompts, config.rollout.val_kwargs)
            at_once = SAMPLES_PER_WORKER * workers.group.world_size
            outcomes = _sample(workers.generator, environment, at_once, out / SAMPLES, right_from)
    n = config.rollout.val_kwargs.n
    sources = {source: _results(rows, n) for source, rows in outcomes.items()}
    print(printable("\n".join(line for pair in sources.items() for line in _lines(*pair))))
    record = {
        "format": FORMAT,
        "model": str(model),
        "right_from": right_from,
        "sources": sources,
        "config": without_secrets(config),
    }
    write_atomically(out / RESULTS, json.dumps(record, indent=2))
    log.info("%s and %s are in %s", RESULTS, SAMPLES, out)


def _sample(
    generator: Generator, environment: Environment, at_once: int, file: Path, right_from: float
) -> dict[str, list[Outcome]]:
    """Write each sample to the file, and return the outcomes by data source, prompt by prompt."""
    prompts, n = environment.rows, environment.group_size
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    parts = in_parts(prompts, max(1, at_once // n))
    with bar("evaluation") as show:
        for done, part in enumerate(parts, start=1):
            batch = environment.sample(generator, part, Meter())
            right = are_right(batch, environment.rewards.config, right_from)
            rows = list(_records(batch, prompts, n, right))
            try:
                write_lines(rows, file, "a")
            except OSError as error:
                raise RunError(
                    f"{file} cannot be written ({error.strerror}). Make room, and start again."
                ) from None
            unplayed = {row["row"] for row in rows if row.get(KIND) == UNSAMPLED}
            for row in rows:
                if row["row"] not in unplayed:
                    outcomes[row["data_source"]].append((row["right"], row["was_cut"], KIND in row))
            show(done / len(parts))
    return outcomes


def _records(batch: Batch, prompts: PromptSet, n: int, right: Array) -> Iterator[Record]:
    lengths = batch.row_sums(batch.sampled).astype(int)
    for row, record in enumerate(records(batch, prompts)):
        yield record | {
            "score": batch.extras["score"][row],
            "right": bool(right[row]),
            "sample": row % n,
            "tokens": lengths[row],
            "was_cut": bool(batch.finish[row] == Finish.LENGTH),
        }


def _results(outcomes: list[Outcome], n: int) -> dict[str, Any]:
    """Summarise the outcomes of `n` consecutive samples of each prompt."""
    right, was_cut, has_failed = np.array(outcomes).T.reshape(3, -1, n)
    names = {k: f"pass@{k}" if k > 1 else "accuracy" for k in sizes_of_k(n)}
    return {
        "prompts": len(right),
        "samples_per_prompt": n,
        "cut_samples": int(was_cut.sum()),
        "failed_samples": int(has_failed.sum()),
        "metrics": {name: pass_at_k(right.sum(1), n, k)._asdict() for k, name in names.items()},
    }


def _lines(source: str, results: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{one_line(source)}: {results['prompts']:,} prompts x {results['samples_per_prompt']} "
        "sample(s), with 95% intervals"
    )
    for name, interval in results["metrics"].items():
        yield "  {:10}{value:7.1%}   {low:.1%} to {high:.1%}".format(name, **interval)
    if cut := results["cut_samples"]:
        yield f"  {cut:,} sample(s) were cut at data.max_response_length."
    if failed := results["failed_samples"]:
        yield f"  {failed:,} sample(s) count as wrong, since they failed. {SAMPLES} has the causes."
