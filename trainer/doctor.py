"""Check a launch without starting it: give it the launch's own overrides.

With none, report on the installation.
"""

import argparse
import itertools
import shlex
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from config.command_line import ROOT_CONFIG, Parser
from config.compat.easyr1 import is_easyr1, translate_easyr1
from config.errors import UserError, printable, raise_problems
from config.findings import Finding
from config.load import load_jobs
from config.output_filter import filtered_output
from config.schema import ACTOR_ROLE, MODEL, REWARD_MODEL, Config
from trainer.algorithms.registry import roles_of
from trainer.checks.settings import setting_notes, setting_problems
from trainer.cli import run
from trainer.console.findings import print_findings, report_findings, run_check
from trainer.storage.job_paths import with_persistent_paths
from workers.runtime.caches import use_writable_caches

# torch, transformers and Ray are imported where they are needed, since `--only config` must answer
# at once.

PERCENTILES = (50, 90, 99, 100)
WAIT_FOR_DEVICES_S = 30.0


def main(arguments: list[str]) -> None:
    parser = Parser("python -m trainer.doctor", __doc__, entry=None)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--only", choices=["config", "data"], help="check just the config, or just the data"
    )
    mode.add_argument("--json", action="store_true", help="print the table as JSON")
    mode.add_argument(
        "--fetch", action="store_true", help="cache the models, for nodes without internet"
    )
    mode.add_argument(
        "--rehearse",
        action="store_true",
        help="run the launch with a tiny random model, on the devices that are there",
    )
    mode.add_argument(
        "--gpu-memory", type=float, metavar="GIB", help="estimate the memory on GPUs of this size"
    )
    options = parser.parse_intermixed_args(arguments)
    if is_easyr1(options.overrides):
        options.overrides, notes = translate_easyr1(options.overrides)
        command = " \\\n  ".join(
            ["python -m trainer.main_ppo", *map(shlex.quote, options.overrides)]
        )
        print(printable("\n".join([*(f"# {note}" for note in notes), command])), flush=True)
        load_jobs(options, setting_problems)
    elif options.gpu_memory is not None:
        options.overrides += [f"trainer.gpu_memory_gb={options.gpu_memory}"]
        for config in load_jobs(options, setting_problems):
            print(printable("\n".join(memory_report(config))))
    elif options.only or options.fetch or options.rehearse:
        action = REPORTS[options.only or ("fetch" if options.fetch else "rehearse")]
        if options.only != "config":
            report_findings(use_writable_caches())
        jobs = load_jobs(options, (lambda _: ()) if options.fetch else setting_problems)
        with filtered_output():
            for line in itertools.chain.from_iterable(map(action, jobs)):
                print(printable(line), flush=True)
    elif options.overrides or options.config_name != ROOT_CONFIG or options.config_path:
        print_findings(run_check("config", launch_findings(options)), options.json)
    else:
        from trainer.checks.installation import installation_findings

        print_findings(installation_findings(), options.json)


def launch_findings(options: argparse.Namespace) -> Iterator[Finding]:
    jobs = load_jobs(options, setting_problems)
    # The caches must be writable before torch is imported.
    yield from (finding for finding in use_writable_caches() if finding.status != "pass")
    with filtered_output():
        yield from _job_findings(jobs)


def _job_findings(jobs: list[Config]) -> Iterator[Finding]:
    from single_controller.base.errors import WAIT_KEY
    from trainer.checks.inputs import load_inputs, start_reward_clients
    from trainer.checks.preflight import preflight, with_images_known
    from trainer.cluster.node_checks import cluster_findings
    from trainer.monitoring.loggers import why_wandb_is_offline
    from trainer.rehearsal.trial import trial_findings

    for config in map(with_persistent_paths, jobs):
        yield Finding("config", "pass", "The config has no problem.")
        yield from (Finding("config", "warn", remark) for remark in setting_notes(config))
        with start_reward_clients(config) as reward_clients:
            inputs = load_inputs(config)
            findings = list(preflight(config, inputs, reward_clients))
            yield from findings
            has_failed = any(one.status == "fail" for one in findings)
            if not has_failed and (config.environments or config.rollout.agent.is_custom):
                known = with_images_known(config, inputs)
                yield from trial_findings(known, inputs.splits, reward_clients)
        if "wandb" in config.trainer.logger and (offline := why_wandb_is_offline()):
            yield Finding("loggers", "warn", f"{offline}, so it will log offline.")
        else:
            yield Finding("loggers", "pass", ", ".join(["metrics.jsonl", *config.trainer.logger]))
        short_wait = {} if WAIT_KEY in config.given else {WAIT_KEY: WAIT_FOR_DEVICES_S}
        roles = {} if has_failed else roles_of(config)
        yield from run_check("devices", cluster_findings(config.with_values(short_wait), roles))


def fetch(config: Config) -> Iterator[str]:
    """Download the models and adapters, and yield where each is."""
    from rollout.models.files import adapter_folder, model_folder

    if not config.model.path:
        raise UserError(f"{MODEL}.path is not set. Name the model to fetch.")
    # The plugins have not been loaded.
    roles = roles_of(config.with_values({"algorithm.adv_estimator": "gae"}))
    for path, role in {role.model.path: role for role in reversed(roles.values())}.items():
        yield f"{path} is in {role.folder()}"
    for own in config.by_environment.values():
        if (served := own.reward.reward_model).is_served:
            folder = model_folder(served.model_path, f"{REWARD_MODEL}.model_path", weights=False)
            yield f"The tokenizer of {served.model_path} is in {folder}"
    adapters = dict.fromkeys(role.model.lora_adapter_path for role in roles.values())
    yield from (f"{adapter} is in {adapter_folder(adapter)}" for adapter in adapters if adapter)


def memory_report(config: Config) -> Iterator[str]:
    from trainer.memory.advice import report
    from trainer.memory.estimate import Hardware
    from trainer.memory.plan import Planner
    from trainer.memory.shape import shapes_of

    devices = (config.trainer.n_gpus_per_node or 1) * config.trainer.nnodes
    itemsize = 4 if config.trainer.precision == "fp32" else 2
    hardware = Hardware(devices, 2**30 * (config.trainer.gpu_memory_gb or 0), itemsize)
    return report(Planner(roles_of, shapes_of(roles_of(config)), hardware), config)


def rehearse(config: Config) -> Iterator[str]:
    from trainer.rehearsal.run import rehearsal

    return rehearsal(config)


def config_report(config: Config) -> Iterator[str]:
    by_reason = defaultdict(list)
    for key, reason in config.accepted.items():
        by_reason[reason].append(key)
    for key, spelling in config.given.items():
        if key != spelling and spelling not in config.accepted:
            yield f"translated: {spelling} is now {key}."
    yield from (
        f"accepted: {', '.join(keys)} cannot matter, since {reason}."
        for reason, keys in by_reason.items()
    )
    yield from (f"note: {remark}" for remark in setting_notes(config))
    yield "The config has no problem."


def data_report(config: Config) -> Iterator[str]:
    for own in config.by_environment.values():
        try:
            yield from map(own.membership.about, _data_lines(own, config))
        except UserError as error:
            raise UserError(*map(own.membership.about, error.problems)) from None


def _data_lines(config: Config, run: Config) -> Iterator[str]:
    from trainer.checks.inputs import scorer_problems
    from trainer.data.splits import load_splits

    splits = load_splits(config, roles_of(config)[ACTOR_ROLE].tokenizer(), run)
    for prompts in filter(len, splits):
        yield from prompts.summary()
        lengths = prompts.sampled_lengths()
        figures = np.percentile(lengths, PERCENTILES, method="higher")
        listed = ", ".join(
            f"{percent}% within {tokens}"
            for percent, tokens in zip(PERCENTILES, figures, strict=True)
        )
        yield f"{prompts.split}: {prompts.NOUN} tokens, of {len(lengths):,} rows: {listed}."
        text, tokens = prompts.first_as_text()
        yield (
            f"{prompts.split}: the first {prompts.NOUN}, {prompts[0].location}, as the model will "
            f"see it ({tokens} tokens):"
        )
        yield from (f"  | {line}" for line in text.split("\n"))
    raise_problems(scorer_problems(config.reward, *splits))


REPORTS = {"config": config_report, "data": data_report, "fetch": fetch, "rehearse": rehearse}


if __name__ == "__main__":
    run(main)
