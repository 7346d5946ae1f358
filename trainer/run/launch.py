"""Put a run together, from the cheapest check to the most expensive, and take it apart again."""

from config.log import forget_warnings, log
from config.schema import Config
from rollout.models.files import is_available_offline
from trainer.algorithms.registry import roles_of
from trainer.checks.inputs import start_reward_clients
from trainer.checks.preflight import checked_inputs
from trainer.checks.settings import setting_notes
from trainer.cluster.node_checks import cluster_findings
from trainer.cluster.stop_signals import StopSignals
from trainer.console.findings import report_findings
from trainer.monitoring.warning_log import WarningLog
from trainer.plugins import with_plugins
from trainer.run.job import Job
from trainer.run.provenance import ProvenanceRecorder
from trainer.run.replay import replay
from trainer.storage.job_paths import with_persistent_paths
from trainer.storage.run_folder import RunFolder
from workers.colocated import ColocatedWorker


def launch(config: Config, worker_class: type[ColocatedWorker] = ColocatedWorker) -> None:
    """Run one job to its end: train, resume, validate or replay, as the config says."""
    forget_warnings()
    config, stop = with_plugins(with_persistent_paths(config)), StopSignals()
    with stop.handled():
        if config.trainer.replay_episodes:
            replay(config, worker_class)
            return
        provenance = ProvenanceRecorder(config)
        with (
            WarningLog(setting_notes(config)) as warnings,
            start_reward_clients(config) as reward_clients,
        ):
            config, training, validation = checked_inputs(config, reward_clients)
            if not all(is_available_offline(role.model.path) for role in roles_of(config).values()):
                log.info("Checking the devices before the weights are downloaded.")
                report_findings(cluster_findings(config, roles_of(config)))
            with RunFolder(config) as folder:
                job = Job(config, training, validation, reward_clients, folder, stop, worker_class)
                job.run(warnings, provenance)
