"""Generate on replicas that have devices of their own.

Each is a worker group by itself, so one that dies is replaced alone. A replica starts on a thread,
then gets a link to one of the trainer's ranks, and takes episodes once it has weights. Only the
start is on that thread: all else needs the trainer, and so happens in `load`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from typing import Any

from config.errors import TemporaryError, UserError
from config.log import log
from config.schema import TrainerConfig
from rollout.engines.settings import EngineSettings
from rollout.environments.service.client import ServiceSettings
from single_controller.base.errors import Fault, MissingDevicesError, WorkerError
from single_controller.base.group import Call, Timeout, WorkerGroup
from trainer.cluster.generator import Generator
from trainer.cluster.launcher import stall_timeout
from trainer.cluster.rollout import Replica
from trainer.cluster.stop_signals import StopSignals
from trainer.cluster.worker_calls import show_warnings

StartReplica = Callable[[int, Callable[[], None]], WorkerGroup]
"""A function that starts the replica with an index. It calls its second argument while it waits,
which may raise."""
# After a link has failed, its replica gets this long to report the cause.
GRACE_S = 3.0
MIB = 2**20


class SeparateGenerator(Generator):
    """The generator of `separate_async`. Its replicas begin to start when it is built."""

    def __init__(
        self,
        trainer: WorkerGroup,
        stop: StopSignals,
        settings: EngineSettings,
        config: TrainerConfig,
        start: StartReplica,
    ) -> None:
        super().__init__(trainer, stop, settings)
        self._replicas = []
        self._config = config
        self._start = start
        # The trainer must give a link up before the driver takes its wait for a hang.
        self._link_timeout_s = min(config.probe_timeout_s, config.stall_timeout_s / 2)
        self._agents: dict[str, ServiceSettings] = {}
        self._version: int | None = None
        self._current: set[Replica] = set()
        """The replicas that have the weights of that version."""
        self._losses: Counter[int] = Counter()
        """How often each replica was lost since the weights last changed."""
        self._without_devices: set[int] = set()
        self._is_closed = False
        self._threads = ThreadPoolExecutor(self.replica_count, "replica")
        self._starting: dict[int, Future[WorkerGroup]] = {}
        for index in range(self.replica_count):
            self._start_on_thread(index)

    def wait_until_started(self, weight_version: Callable[[], int]) -> None:
        """Wait for the first start of all replicas. A failure would come again, so it is raised."""
        self._weight_version = weight_version
        for future in as_completed(self._starting.values()):
            future.result()

    def start_agents(self, agents: ServiceSettings, environment: str = "") -> None:
        self._agents[environment] = agents
        self._finish(_call_all(self._replicas, "start_agents", agents, environment))

    def close(self) -> None:
        """Stop all replicas.

        No thread may be left, since one that calls Ray after its shutdown would start it anew.
        """
        super().close()
        self._is_closed = True
        self._threads.shutdown()
        started = [future.result() for future in self._starting.values() if not future.exception()]
        for group in (*started, *(replica.group for replica in self._replicas)):
            group.shutdown()

    def _load(self) -> None:
        are_replacements = self._version is not None
        if self._version != self._weight_version():
            self._version = self._weight_version()
            self._current.clear()
            self._losses.clear()
        started = self._take_started()
        if are_replacements:
            for replica in started:
                address = replica.group.locations[0].address
                log.info("Generation replica %d is back, on %s.", replica.index, address)
        self._connect(started)
        if behind := [replica for replica in self._replicas if replica not in self._current]:
            self._transfer(behind)

    def _admit_replacements(self) -> None:
        if any(future.done() for future in self._starting.values()):
            self._load()

    def _lose(self, replica: Replica, error: WorkerError) -> None:
        self._replicas.remove(replica)
        replica.group.shutdown()
        self._replace(replica.index, error)

    def _start_on_thread(self, index: int) -> None:
        def require_open() -> None:
            if self._is_closed:
                raise CancelledError

        self._starting[index] = self._threads.submit(self._start, index, require_open)

    def _replace(self, index: int, error: WorkerError) -> None:
        self._losses[index] += 1
        may_not_recur = error.fault in (Fault.PROCESS, Fault.NODE)
        if not may_not_recur or self._losses[index] > self._config.max_restarts:
            error.args = (f"Generation replica {index}: {error}",)
            raise error
        log.warning(
            f"warning: Generation replica {index} is lost. A new one is starting while training "
            f"goes on, and its episodes start again.\n{error}"
        )
        self._start_on_thread(index)

    def _take_started(self) -> list[Replica]:
        """Return the replicas that have newly started, and try again those that have failed to."""
        ended = {index: future for index, future in self._starting.items() if future.done()}
        started = []
        for index, future in ended.items():
            del self._starting[index]
            self._without_devices.discard(index)
            if not future.exception():
                started.append(Replica(index, future.result(), range(future.result().world_size)))
        # Those that have started count first, since a failure is judged by whether any is left.
        self._replicas += started
        for index, future in ended.items():
            if error := future.exception():
                self._try_again(index, error)
        return started

    def _try_again(self, index: int, error: BaseException) -> None:
        """Start a replacement again.

        Its device may be faulty, which ends the run only if no other replica is left.
        """
        if isinstance(error, MissingDevicesError):
            self._without_devices.add(index)
            if len(self._without_devices) == self.replica_count:
                raise TemporaryError(
                    f"No generation replica is left, and none can be replaced. {error}"
                )
        elif not isinstance(error, WorkerError | UserError):
            raise error
        elif not self._replicas:
            self._replace(index, WorkerError(str(error), 0, "start-up", Fault.PROCESS))
            return
        log.warning(
            f"warning: Generation replica {index} could not be replaced yet, and is tried again. "
            f"{error}"
        )
        self._start_on_thread(index)

    def _connect(self, replicas: list[Replica]) -> None:
        """Link each new replica to one of the trainer's ranks.

        All ranks gather all weights, so any can send them.
        """
        for environment, agents in self._agents.items():
            replicas = list(self._finish(_call_all(replicas, "start_agents", agents, environment)))
        if not replicas:
            return
        ranks = self._group.world_size
        offers = {}
        for replica in replicas:
            ends = [self._group.locations[replica.index % ranks], *replica.group.locations]
            is_on_one_node = len({location.node_id for location in ends}) == 1
            offers[replica] = replica.group.start_call("offer_rendezvous", {0: (is_on_one_node,)})
        by_rank: list[dict[int, Any]] = [{} for _ in range(ranks)]
        calls: dict[Replica, Call] = {}
        for replica, rendezvous in self._finish(offers).items():
            by_rank[replica.index % ranks][replica.index] = rendezvous
            calls |= _call_all([replica], "connect_to_trainer", rendezvous, self.settings.timeout_s)
        # Each end of a link waits for the other, so the replicas' calls must have begun by now.
        failures = self._group.connect_to_replicas(by_rank, [self._link_timeout_s] * ranks)
        self._finish(calls, failures)

    def _transfer(self, replicas: list[Replica]) -> None:
        # The trainer and all other replicas wait meanwhile, so one that hangs is given up sooner
        # than usual.
        for replica in replicas:
            replica.group.set_timeout(Timeout(self._link_timeout_s, "trainer.probe_timeout_s"))
        calls = _call_all(replicas, "sync_weights")
        indices = [replica.index for replica in replicas]
        uses_checkpoint_names = self.settings.name == "vllm"
        bucket_bytes = MIB * self.settings.rollout.checkpoint_engine.update_weights_bucket_megabytes
        failures = self._group.send_weights(indices, uses_checkpoint_names, bucket_bytes)
        loaded = self._finish(calls, failures)
        statuses = self._finish(_call_all(loaded, "status"))
        show_warnings(statuses.values())
        for replica in statuses:
            self._current.add(replica)
            replica.group.set_timeout(stall_timeout(self._config))

    def _finish(
        self, calls: dict[Replica, Call], link_failures: Sequence[dict[int, str]] = ()
    ) -> dict[Replica, Any]:
        """Return the first rank's result of each replica whose call works, and lose the rest.

        `link_failures` says, for each of the trainer's ranks, why its links have failed.
        """
        causes = {index: cause for by_index in link_failures for index, cause in by_index.items()}
        results = {}
        for replica, call in calls.items():
            try:
                if replica.index not in causes or replica.group.wait_for_any([call], GRACE_S):
                    result = call.get()[0]
                if cause := causes.get(replica.index):
                    text = f"The trainer cannot reach it: {cause}"
                    raise WorkerError(text, 0, "sync_weights", Fault.PROCESS)
                results[replica] = result
            except WorkerError as error:
                self._lose(replica, error)
        return results


def _call_all(replicas: Iterable[Replica], method: str, *arguments: Any) -> dict[Replica, Call]:
    return {
        replica: replica.group.start_call(method, dict.fromkeys(replica.ranks, arguments))
        for replica in replicas
    }
