"""Sample a model on the validation rows, write every sample, and say how many were right."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import RunError, one_line, printable
from config.log import log
from config.schema import ACTOR, ACTOR_ROLE, MODE, ROLLOUT, Config
from config.show import without_secrets
from trainer.algorithms.registry import roles_of
from trainer.checks.inputs import RewardClients, start_reward_clients
from trainer.checks.preflight import checked_inputs
from trainer.cluster.generator import Generator
from trainer.cluster.start import start_workers
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar
from trainer.data.mixed_rows import MixedRows
from trainer.episodes.environment import Environment, reward_role_names, start_environments
from trainer.episodes.failed_episodes import KIND, UNSAMPLED
from trainer.evaluation.pass_at_k import are_right, pass_at_k, sizes_of_k
from trainer.evaluation.validation import held_out, in_parts
from trainer.memory.plan import GPU_MEMORY_UTILIZATION
from trainer.monitoring.dumps import write_lines
from trainer.monitoring.episodes.record import Describer
from trainer.monitoring.meter import Meter
from trainer.plugins import with_plugins
from trainer.run.provenance import ProvenanceRecorder
from trainer.storage.atomic import write_atomically
from trainer.storage.evaluation_folder import (
    RESULTS,
    SAMPLES,
    content_ids,
    evaluating_into,
    require_free,
)
from trainer.storage.job_paths import with_persistent_paths
from trainer.storage.provenance import Provenance, read_provenance
from trainer.storage.resume import fingerprint
from trainer.storage.upgrade import read_record, record_text

# Each part is written before the next begins. A smaller one would leave the engines idle more
# often.
SAMPLES_PER_WORKER = 4096
# With no models on the device, the engine can take more of it.
ENGINE_ONLY_UTILIZATION = 0.85
Outcome = tuple[bool, bool, bool]
"""An outcome says whether a sample was right, was cut at the length limit, and has failed."""


def evaluate(config: Config, out: Path, right_from: float, is_in_sweep: bool = False) -> None:
    """Evaluate into the folder `out`.

    A sample is right if its `acc`, or else its score, is at least `right_from`. A sweep that is
    started again passes over the jobs that it has finished.
    """
    config = with_plugins(with_persistent_paths(_for_evaluation(config, out)))
    out = config.trainer.run_folder
    if not is_in_sweep:
        require_free(out)
    provenance = ProvenanceRecorder(config)
    with StopSignals().handled(), start_reward_clients(config) as reward_clients:
        config, _, rows = checked_inputs(config, reward_clients)
        # This downloads each once, and not on every rank.
        folders = {name: role.folder() for name, role in roles_of(config).items()}
        splits, weights = {"validation": rows}, {ACTOR_ROLE: fingerprint(folders[ACTOR_ROLE])}
        if is_in_sweep and _has_results(out, provenance.start(config, splits, weights), right_from):
            log.info("This evaluation has finished. Its results are in %s", out)
            return
        with evaluating_into(out):
            sources = _measure(config, rows, reward_clients, right_from)
            _print(sources, config)
            record = {
                "model": str(folders[ACTOR_ROLE]),
                "right_from": right_from,
                "sources": sources,
                "config": without_secrets(config),
            }
            provenance.write(out, config, splits, weights)
            write_atomically(out / RESULTS, record_text("evaluation", record, indent=2))
    log.info("%s and %s are in %s", RESULTS, SAMPLES, out)


def _for_evaluation(config: Config, out: Path) -> Config:
    """Return the config without what only training needs."""
    engine_only: dict[str, Any] = {
        "trainer.default_local_dir": str(out),
        # An algorithm that needs no scores would let rows without a ground truth pass, and score 0.
        "algorithm.name": None,
        "distillation.enabled": False,
        f"{ACTOR}.policy_loss.loss_mode": "vanilla",
        MODE: "sync",  # Nothing trains, so the engines take the trainer's devices.
        f"{ROLLOUT}.nnodes": 0,
    }
    # A reward model takes turns with the engine, as it does when a training run validates.
    if not reward_role_names(config):
        utilization = config.value(GPU_MEMORY_UTILIZATION) or ENGINE_ONLY_UTILIZATION
        engine_only |= {f"{ROLLOUT}.free_cache_engine": False, GPU_MEMORY_UTILIZATION: utilization}
    return config.with_values(engine_only)


def _has_results(out: Path, start: Provenance | None, right_from: float) -> bool:
    """Return whether this very evaluation has finished in the folder."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        results = read_record("evaluation", out / RESULTS)
        return results["right_from"] == right_from and read_provenance(out) == [start]
    return False


def _measure(
    config: Config, rows: MixedRows, reward_clients: RewardClients, right_from: float
) -> dict[str, Any]:
    """Start the workers, write every sample, and return the results of each data source."""
    out = config.trainer.run_folder
    declare_roles = roles_of if reward_role_names(config) else None
    sources: dict[str, Any] = {}
    with start_workers(config, declare_roles, out / "logs") as workers:
        assert workers.generator
        environments = start_environments(workers, rows, reward_clients)
        at_once = SAMPLES_PER_WORKER * workers.group.world_size
        describer = Describer(rows, config)
        for environment in held_out(environments, rows, config).values():
            found = _sample(
                workers.generator, environment, describer, at_once, out / SAMPLES, right_from
            )
            n = environment.group_size
            sources |= {source: _results(outcomes, n) for source, outcomes in found.items()}
    return sources


def _sample(
    generator: Generator,
    environment: Environment,
    describer: Describer,
    at_once: int,
    file: Path,
    right_from: float,
) -> dict[str, list[Outcome]]:
    """Write each sample to the file, and return the outcomes by data source, prompt by prompt."""
    prompts, n = environment.rows, environment.group_size
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    parts = in_parts(prompts, max(1, at_once // n))
    with bar("evaluation") as show:
        for done, part in enumerate(parts, start=1):
            batch = environment.sample(generator, part, Meter())
            right = are_right(batch, environment.rewards.config, right_from)
            asked = prompts.identities([batch.prompts[one].row for one in batch.groups.tolist()])
            rows: list[dict[str, Any]] = [
                record
                | {"score": batch.extras["score"][row], "right": bool(right[row])}
                | content_ids(asked[row])
                for row, record in enumerate(describer.records(batch))
            ]
            try:
                write_lines(rows, file, "a")
            except OSError as error:
                raise RunError(
                    f"{file} cannot be written ({error.strerror}). Make room, and start again."
                ) from None
            unplayed = {row["row"] for row in rows if row.get(KIND) == UNSAMPLED}
            for row in rows:
                if row["row"] not in unplayed:
                    source = prompts.membership.name or row["data_source"]
                    outcomes[source].append((row["right"], row["was_cut"], KIND in row))
            show(done / len(parts))
    return outcomes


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


def _print(sources: dict[str, Any], config: Config) -> None:
    print(printable("\n".join(line for pair in sources.items() for line in _lines(*pair))))
    if config.environments:
        mean = np.mean([own["metrics"]["accuracy"]["value"] for own in sources.values()])
        print(f"The mean accuracy of the environments is {mean:.1%}.")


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
