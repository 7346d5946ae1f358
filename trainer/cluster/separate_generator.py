"""Replicas on devices of their own.

Each is a worker group by itself, so one that dies is replaced alone.

A replica starts on a thread, then gets a link to one of the trainer's ranks, and takes episodes
once it has weights.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

from config.errors import TemporaryError, UserError
from config.log import log
from config.schema import Config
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
        engine: EngineSettings,
        config: Config,
        start: StartReplica,
    ) -> None:
        super().__init__(trainer, stop, engine)
        self._replicas = []
        self._config, self._start = config, start
        self._uses_checkpoint_names = engine.name == "vllm"
        # The trainer must give a link up before the driver takes its wait for a hang.
        self._link_timeout_s = min(
            config.trainer.probe_timeout_s, config.trainer.stall_timeout_s / 2
        )
        self._agent_service: ServiceSettings | None = None
        self._versions: dict[Replica, int] = {}
        self._losses: Counter[int] = Counter()
        """How often each replica was lost since the weights last changed."""
        self._replaced: set[int] = set()
        self._without_devices: set[int] = set()
        self._version: int | None = None
        self._is_closed = False
        self._threads = ThreadPoolExecutor(self.replica_count, "replica")
        self._starting = {
            index: self._start_on_thread(index) for index in range(self.replica_count)
        }

    def wait_until_started(self, weight_version: Callable[[], int]) -> None:
        """Wait for the first start of all replicas.

        A failure in it would come again, so it is raised.
        """
        self._weight_version = weight_version
        while wait(self._starting.values(), 1).not_done:
            self._raise_first_failure()
        self._raise_first_failure()

    def start_agents(self, settings: ServiceSettings) -> None:
        self._agent_service = settings
        self._finish(self._call_all(self._replicas, "start_agents", settings))

    def _load(self) -> None:
        if self._version != self._weight_version():
            self._version, self._losses = self._weight_version(), Counter()
        self._connect(self._take_started())
        if behind := [
            replica for replica in self._replicas if self._versions.get(replica) != self._version
        ]:
            self._transfer(behind)

    def _admit_replacements(self) -> None:
        if any(future.done() for future in self._starting.values()):
            self._load()

    def _lose(self, replica: Replica, error: WorkerError) -> None:
        self._replicas.remove(replica)
        self._versions.pop(replica, None)
        replica.group.shutdown()
        self._replace(replica.index, error)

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

    def _start_on_thread(self, index: int) -> Future[WorkerGroup]:
        def require_open() -> None:
            if self._is_closed:
                raise CancelledError

        return self._threads.submit(self._start, index, require_open)

    def _raise_first_failure(self) -> None:
        for future in self._starting.values():
            if future.done():
                future.result()

    def _replace(self, index: int, error: WorkerError) -> None:
        self._losses[index] += 1
        self._replaced.add(index)
        if (
            error.fault not in (Fault.PROCESS, Fault.NODE)
            or self._losses[index] > self._config.trainer.max_restarts
        ):
            error.args = (f"Generation replica {index}: {error}",)
            raise error
        text = "A new one is starting while training goes on, and its episodes start again."
        log.warning("warning: Generation replica %d is lost. %s\n%s", index, text, error)
        self._starting[index] = self._start_on_thread(index)

    def _take_started(self) -> list[Replica]:
        """Return the replicas that have started since the last call, and start again those that
        have failed to."""
        ended = {index: future for index, future in self._starting.items() if future.done()}
        started = []
        for index, future in ended.items():
            del self._starting[index]
            self._without_devices.discard(index)
            if not future.exception():
                started.append(Replica(index, future.result(), range(future.result().world_size)))
                if index in self._replaced:
                    log.info(
                        "Generation replica %d is back, on %s.",
                        index,
                        future.result().locations[0].address,
                    )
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
            "warning: Generation replica %d could not be replaced yet, and is tried again. %s",
            index,
            error,
        )
        self._starting[index] = self._start_on_thread(index)

    def _connect(self, replicas: list[Replica]) -> None:
        """Link each new replica to one of the trainer's ranks.

        All ranks gather all weights, so any can send them.
        """
        if self._agent_service:
            replicas = list(
                self._finish(self._call_all(replicas, "start_agents", self._agent_service))
            )
        if not replicas:
            return
        trainer, offers = self.group, {}
        for replica in replicas:
            ends = [trainer.locations[replica.index % trainer.world_size], *replica.group.locations]
            is_on_one_node = len({location.node_id for location in ends}) == 1
            offers[replica] = replica.group.start_call("offer_rendezvous", {0: (is_on_one_node,)})
        by_rank: list[dict[int, Any]] = [{} for _ in range(trainer.world_size)]
        calls: dict[Replica, Call] = {}
        timeout_s = self._config.actor_rollout_ref.nccl_timeout
        for replica, rendezvous in self._finish(offers).items():
            by_rank[replica.index % trainer.world_size][replica.index] = rendezvous
            calls |= self._call_all([replica], "connect_to_trainer", rendezvous, timeout_s)
        self._finish(
            calls, trainer.connect_to_replicas(by_rank, [self._link_timeout_s] * trainer.world_size)
        )

    def _transfer(self, replicas: list[Replica]) -> None:
        bucket_bytes = MIB * self._config.rollout.checkpoint_engine.update_weights_bucket_megabytes
        # The trainer and all other replicas wait meanwhile, so one that hangs is given up sooner
        # than usual.
        for replica in replicas:
            replica.group.set_timeout(Timeout(self._link_timeout_s, "trainer.probe_timeout_s"))
        calls = self._call_all(replicas, "sync_weights")
        indices = [replica.index for replica in replicas]
        failures = self.group.send_weights(indices, self._uses_checkpoint_names, bucket_bytes)
        statuses = self._finish(self._call_all(list(self._finish(calls, failures)), "status"))
        show_warnings(statuses.values())
        for replica in statuses:
            self._versions[replica] = self._weight_version()
            replica.group.set_timeout(stall_timeout(self._config.trainer))

    def _call_all(
        self, replicas: list[Replica], method: str, *arguments: Any
    ) -> dict[Replica, Call]:
        return {
            replica: replica.group.start_call(method, dict.fromkeys(replica.ranks, arguments))
            for replica in replicas
        }

    def _finish(
        self, calls: dict[Replica, Call], link_failures: Sequence[dict[int, str]] = ()
    ) -> dict[Replica, Any]:
        """Return the first rank's result of each replica that has survived its call, and replace
        the others.

        `link_failures` holds, for each of the trainer's ranks, why its links to some replicas have
        failed.
        """
        causes = {index: cause for by_index in link_failures for index, cause in by_index.items()}
        results = {}
        for replica, call in calls.items():
            try:
                if replica.index not in causes or replica.group.wait_for_any([call], GRACE_S):
                    result = call.get()[0]
                if cause := causes.get(replica.index):
                    raise WorkerError(
                        f"The trainer cannot reach it: {cause}", 0, "sync_weights", Fault.PROCESS
                    )
                results[replica] = result
            except WorkerError as error:
                self._lose(replica, error)
        return results
