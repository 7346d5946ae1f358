"""Test a group of workers on their nodes, before any model loads."""

import itertools
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from config.checks.conflicts import layout_problems
from config.findings import Finding, findings_for
from config.schema import ROLLOUT, Config, TrainerConfig
from single_controller.base.group import Timeout, WorkerGroup
from tandem_internal.paths import is_writable
from trainer.cluster.engine_choice import engine_name, engine_problems
from trainer.cluster.known_errors import suggesting_fixes
from trainer.cluster.launcher import Placement, connected, open_group, reserved_devices
from trainer.cluster.precision import allows_fp16, vllm_findings
from workers.device_worker import DeviceWorker
from workers.roles import Roles
from workers.runtime.node import NodeReport, installed_versions


def nodes_have_vllm(group: WorkerGroup) -> bool:
    return all(report.has_vllm for report in group.prepared)


def cluster_findings(config: Config, roles: Roles) -> Iterator[Finding]:
    """Test the nodes and devices, on workers that are started for this alone."""
    with tempfile.TemporaryDirectory() as logs, connected(config), suggesting_fixes():
        if not is_writable(config.trainer.run_folder):  # Another check reports that.
            config = config.with_values({"trainer.default_local_dir": logs})
        with reserved_devices(config) as (placement, replicas):
            with open_group(config, DeviceWorker, Path(logs), placement) as group:
                yield from node_findings(config, group)
                yield from device_findings(config, group, roles)

            def test(index: int, placement: Placement) -> list[Finding]:
                with open_group(config, DeviceWorker, Path(logs, str(index)), placement) as group:
                    return replica_findings(config, group)

            with ThreadPoolExecutor(len(replicas) + 1) as threads:
                tests = threads.map(test, itertools.count(), replicas)
                yield from dict.fromkeys(itertools.chain.from_iterable(tests))
            if replicas:
                yield Finding(
                    "devices",
                    "pass",
                    f"{config.rollout.devices} more generate, as {len(replicas)} replica(s).",
                )


def replica_findings(config: Config, group: WorkerGroup) -> list[Finding]:
    """Connect and test the workers of a separate replica, and return what is wrong.

    It needs no run folder.
    """
    failures = [one for one in node_findings(config, group, trains=False) if one.status == "fail"]
    findings = device_findings(config, group, {}, trains=False)
    return failures or [one for one in findings if one.status != "pass"]


def node_findings(config: Config, group: WorkerGroup, trains: bool = True) -> Iterator[Finding]:
    """Judge what the nodes reported when their workers started."""
    names = [f"{place.hostname} ({place.address})" for place in group.locations]
    reports: list[NodeReport] = group.prepared
    nodes_by_finding = defaultdict(list)
    for name, report in zip(names, reports, strict=True):
        for finding in report.findings:
            nodes_by_finding[finding].append(name)
    for finding, nodes in nodes_by_finding.items():
        names_nodes = len(set(names)) > 1 and finding.status != "pass"
        where = f"On {', '.join(dict.fromkeys(nodes))}: " if names_nodes else ""
        yield Finding(finding.check, finding.status, where + finding.text)
    disagreements = _disagreements(dict(zip(names, reports, strict=True)))
    yield from findings_for("versions", disagreements, "Every node has the same.")
    for problem in engine_problems(config, nodes_have_vllm(group)):
        yield Finding("engine", "fail", problem)
    if trains:
        yield _shared_folder_finding(config.trainer, names, reports)
        for problem in layout_problems(config, group.world_size):
            yield Finding("devices", "fail", problem)
    size = config.rollout.tensor_model_parallel_size
    spans_nodes = any(
        len({*names[start : start + size]}) > 1 for start in range(0, len(names), size)
    )
    if spans_nodes and config.trainer.device == "cuda" and config.has_colocated_engines:
        yield Finding(
            "devices",
            "warn",
            f"{ROLLOUT}.tensor_model_parallel_size={size} spreads an engine over several nodes, "
            "which is slow. Choose a divisor of a node's GPUs.",
        )


def _shared_folder_finding(
    config: TrainerConfig, names: list[str], reports: list[NodeReport]
) -> Finding:
    blind = dict.fromkeys(
        name for name, report in zip(names, reports, strict=True) if not report.sees_marker
    )
    if not blind:
        return Finding("shared folder", "pass", "Every node sees the run folder.")
    is_needed = config.keeps_checkpoints or not reports[0].sees_marker
    return Finding(
        "shared folder",
        "fail" if is_needed else "warn",
        f"{', '.join(blind)} cannot see the driver's {config.default_local_dir}. Put "
        "trainer.default_local_dir on storage that all nodes share.",
    )


def device_findings(
    config: Config, group: WorkerGroup, roles: Roles, trains: bool = True
) -> Iterator[Finding]:
    """Let the workers form their process group, and test their collectives and kernels."""
    trainer, timeout_s = config.trainer, config.actor_rollout_ref.nccl_timeout
    group.set_timeout(
        Timeout(trainer.probe_timeout_s, "trainer.probe_timeout_s", logs_waiting=True)
    )
    may_use_fp16 = allows_fp16(config, roles)
    dtype = group.connect(trainer.device, trainer.precision, timeout_s, may_use_fp16)[0]
    yield Finding(
        "devices",
        "pass",
        f"{group.world_size} worker(s) on {trainer.device}, computing in {dtype}.",
    )
    has_engine = config.has_colocated_engines or not trains
    is_vllm = engine_name(config.rollout, nodes_have_vllm(group)) == "vllm"
    if trainer.device == "cuda" and has_engine and is_vllm:
        yield from vllm_findings(group.describe_device())
    group.probe_collectives()
    yield Finding("collectives", "pass", "All-gather and all-reduce give the right values.")
    yield from dict.fromkeys(finding for findings in group.probe_kernels() for finding in findings)


def _disagreements(reports: dict[str, NodeReport]) -> Iterator[str]:
    """Yield the packages whose releases differ.

    A driver without GPUs may have another build, or lack vLLM.
    """
    versions = {"the driver": installed_versions()}
    versions |= {node: report.versions for node, report in reports.items()}
    for name in ("python", "tandem", "torch", "transformers", "vllm", "numpy"):
        by_node = {node: installed.get(name, "none") for node, installed in versions.items()}
        if name in ("vllm", "tandem"):
            del by_node["the driver"]
        digits = 2 if name in ("python", "numpy") else 3
        releases = {tuple(one.partition("+")[0].split(".")[:digits]) for one in by_node.values()}
        if len(releases) > 1:
            listed = ", ".join(f"{version} on {node}" for node, version in by_node.items())
            yield f"The nodes differ in {name}: {listed}. Install the same everywhere."
