"""A group of workers in Ray actors, which is called as one."""

import functools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from config.errors import UserError, first_line
from config.secrets import remembered
from single_controller.base.decorator import (
    Arguments,
    Dispatch,
    Execute,
    Registration,
    arguments_by_rank,
    registered_methods,
)
from single_controller.base.errors import WAIT_KEY, WorkerError
from single_controller.base.group import Location, Timeout, WorkerGroup
from single_controller.ray.actor import RemoteException, WorkerActor
from single_controller.ray.cluster import has_lost_own_gcs, require_own_gcs
from single_controller.ray.failure import Failure, failure_error, stall_error
from single_controller.ray.heartbeat import HeartbeatMonitor
from single_controller.ray.private_variables import withheld
from single_controller.ray.resource_pool import RayResourcePool

POLL_S = 1.0
# After one rank fails, the others get this long to report a failure that came before it.
GRACE_S = 2.0


class RayClassWithInitArgs:
    """A worker class, with the arguments from which each actor builds its instance."""

    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        # verl's users put @ray.remote on their worker classes.
        self.cls = (
            cls.__ray_metadata__.modified_class.__bases__[0]
            if hasattr(cls, "__ray_metadata__")
            else cls
        )
        self.factory = functools.partial(self.cls, *args, **kwargs)


@dataclass(eq=False)
class PendingCall:
    """A call that is under way, such as that of a method registered with `blocking=False`."""

    group: "RayWorkerGroup"
    method: str
    references: dict[int, Any]
    """Ray's reference to the result of each rank that runs the call."""
    has_one_result: bool = False
    stall: WorkerError | None = None

    def get(self) -> Any:
        if self.stall:
            raise self.stall
        results = self.group._collect(self.method, self.references)
        return results[0] if self.has_one_result else results

    def has_stalled(self) -> bool:
        """Check for a stall without waiting. A stall stops the group, and `get` then raises it."""
        try:
            self.group._require_progress(self.method, sorted(self.references))
        except WorkerError as error:
            self.stall = error
        return bool(self.stall)


class RayWorkerGroup(WorkerGroup):
    """A `WorkerGroup` with one Ray actor for each slot of a resource pool.

    The workers' registered methods become methods of the group. The first failure of any worker
    stops them all and raises `WorkerError`.

    `prepare` runs in each process before the worker's class is imported, and its results become
    `prepared`. `neighbours` is the number of other groups' workers that share a node's cores.
    `check` is called about once a second during any wait, which it can end by raising.
    """

    def __init__(
        self,
        resource_pool: RayResourcePool,
        ray_cls_with_init: RayClassWithInitArgs,
        *,
        ray_wait_register_center_timeout: float = 300,
        worker_env: Mapping[str, str] | None = None,
        log_dir: Path | None = None,
        prepare: Callable[[], Any] = dict,
        import_timeout: Timeout | None = None,
        neighbours: int = 0,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        if not ray.is_initialized():
            raise RuntimeError(
                "Ray is not running. Build the group within `with "
                "single_controller.ray.connect():`."
            )
        self.world_size = resource_pool.world_size
        self._log_dir = log_dir
        self._check = check
        self._actors: list[Any] = []
        self._monitor = HeartbeatMonitor(self.world_size)
        self._placement_group = resource_pool.reserve(ray_wait_register_center_timeout, check)
        try:
            self._start_actors(resource_pool, ray_wait_register_center_timeout)
            self._monitor.timeout = import_timeout or Timeout(
                ray_wait_register_center_timeout, WAIT_KEY, logs_waiting=True
            )
            # Libraries read their variables when they are imported, so those are set first.
            self._set_up_actors(worker_env or {}, neighbours)
            self.prepared = self._run_on_actors("prepare", prepare)
            self._run_on_actors("start-up", ray_cls_with_init.factory, is_factory=True)
            self._monitor.timeout = Timeout()
        except BaseException:
            self.shutdown()
            raise
        for name, method in registered_methods(ray_cls_with_init.cls):
            setattr(self, name, functools.partial(self._call, name, method.registration))

    def execute_all_sync(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        """Call any method on all workers, as `Dispatch.ALL_TO_ALL` does, and return a list."""
        return self._call(
            method_name, Registration(Dispatch.ALL_TO_ALL, Execute.ALL, True), *args, **kwargs
        )

    def execute_rank_zero_sync(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call any method on rank 0, and return its result."""
        return self._call(
            method_name, Registration(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO, True), *args, **kwargs
        )

    def set_timeout(self, timeout: Timeout) -> None:
        self._monitor.timeout = timeout

    def start_call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> PendingCall:
        return self._start_call(method, {rank: (args, {}) for rank, args in arguments.items()})

    def wait_for_any(self, calls: Sequence[Any], timeout_s: float) -> list[Any]:
        require_own_gcs()
        references = [reference for call in calls for reference in call.references.values()]
        ray.wait(references, timeout=timeout_s)
        # That has waited for one result. This asks for all that are there.
        ready = set(ray.wait(references, num_returns=len(references), timeout=0)[0])
        return [
            call
            for call in calls
            if not ready.isdisjoint(call.references.values()) or call.has_stalled()
        ]

    def check_alive(self, phase: str) -> None:
        self._collect(
            phase, {rank: actor.__ray_ready__.remote() for rank, actor in enumerate(self._actors)}
        )

    def shutdown(self) -> None:
        if self._actors:
            self.before_shutdown()
        self._kill()

    def _kill(self) -> None:
        actors, self._actors = self._actors, []
        if has_lost_own_gcs():  # The workers end together with the rest of that Ray.
            return
        for actor in actors:
            ray.kill(actor)
        if actors:
            remove_placement_group(self._placement_group)
            self._monitor.close()

    def _start_actors(self, resources: RayResourcePool, timeout_s: float) -> None:
        as_actor = ray.remote(num_cpus=0, num_gpus=int(resources.use_gpu), max_restarts=0)
        actor_class = as_actor(WorkerActor)
        for bundle, count in enumerate(resources.process_on_nodes):
            strategy = PlacementGroupSchedulingStrategy(
                self._placement_group, placement_group_bundle_index=bundle
            )
            self._actors += [
                actor_class.options(scheduling_strategy=strategy).remote() for _ in range(count)
            ]
        calls = [actor.locate.remote() for actor in self._actors]
        late, deadline = calls, time.monotonic() + timeout_s
        while late and time.monotonic() < deadline:
            self._check()
            _, late = ray.wait(late, num_returns=len(late), timeout=POLL_S)
        if late:
            raise UserError(
                f"Worker(s) {sorted(map(calls.index, late))} did not start within {timeout_s:g} s. "
                f"Check that Tandem is installed on every node, or raise {WAIT_KEY}."
            )
        try:
            locations: list[Location] = ray.get(calls)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1:] or [first_line(error)]
            raise UserError(
                f"A worker could not start: {cause[0]} Install Tandem on every node."
            ) from None
        # Ray places the actors as it likes, so ranks are given out only now.
        order = rank_order(locations, ray.get_runtime_context().get_node_id())
        self._actors = [self._actors[index] for index in order]
        self.locations = [locations[index] for index in order]

    def _set_up_actors(self, worker_env: Mapping[str, str], neighbours: int) -> None:
        [rendezvous] = self._collect("start-up", {0: self._actors[0].rendezvous.remote()})
        workers_per_node = Counter(location.node_id for location in self.locations)
        calls = {}
        for rank, (actor, location) in enumerate(zip(self._actors, self.locations, strict=True)):
            local_size = workers_per_node[location.node_id]
            threads = str(max(1, location.cores // (local_size + neighbours)))
            defaults = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
            identity = {
                "RANK": str(rank),
                "WORLD_SIZE": str(self.world_size),
                "LOCAL_WORLD_SIZE": str(local_size),
            }
            variables = {**defaults, **withheld, **worker_env, **identity, **rendezvous}
            calls[rank] = actor.set_up.remote(
                variables, Path.cwd(), self._log_file(rank), self._monitor.channel, remembered()
            )
        self._collect("start-up", calls)

    def _run_on_actors(
        self, phase: str, function: Callable[[], Any], is_factory: bool = False
    ) -> list[Any]:
        # As bytes, it is unpickled inside `run`, which can report an import that fails.
        pickled = ray.cloudpickle.dumps(function)
        calls = [actor.run.remote(pickled, is_factory) for actor in self._actors]
        return self._collect(phase, dict(enumerate(calls)))

    def _call(self, method: str, registration: Registration, /, *args: Any, **kwargs: Any) -> Any:
        call = self._start_call(
            method, dict(enumerate(arguments_by_rank(registration, self.world_size, args, kwargs)))
        )
        call.has_one_result = registration.execute is Execute.RANK_ZERO
        return call.get() if registration.blocking else call

    def _start_call(self, method: str, by_rank: Mapping[int, Arguments]) -> PendingCall:
        if not self._actors:
            raise RuntimeError(f"Cannot call {method}: this worker group has been stopped.")
        self._monitor.start_call()
        references = {
            rank: self._actors[rank].call.remote(method, *arguments)
            for rank, arguments in by_rank.items()
        }
        return PendingCall(self, method, references)

    def _require_progress(self, phase: str, waiting: list[int]) -> None:
        if stalled := self._monitor.stalled_ranks(phase, waiting):
            self._kill()
            raise stall_error(stalled, phase, self._monitor, self.locations)

    def _collect(self, phase: str, calls: dict[int, Any]) -> list[Any]:
        """Wait for one call per rank, and return their results.

        A failure or a stall stops the group.
        """
        self._monitor.start_call()
        pending = {call: rank for rank, call in calls.items()}
        results: dict[int, Any] = {}
        while len(results) < len(calls):
            require_own_gcs()
            self._check()
            self._require_progress(phase, sorted(calls.keys() - results.keys()))
            ready, _ = ray.wait(list(pending), timeout=POLL_S)
            for call in ready:
                rank, outcome = pending.pop(call), _outcome(call)
                if isinstance(outcome, Failure):
                    self._fail(phase, {rank: outcome}, pending)
                # The other calls are the pings below.
                if call == calls.get(rank):
                    results[rank] = outcome
            if not ready:
                if self.on_progress:  # By now, every heartbeat is from this call.
                    self.on_progress(
                        sum(heartbeat.units_done for heartbeat in self._monitor.read())
                    )
                # A rank that has already answered can still die while the others work.
                idle = set(range(len(self._actors))) - set(pending.values())
                pending |= {self._actors[rank].__ray_ready__.remote(): rank for rank in idle}
        return [results[rank] for rank in calls]

    def _fail(self, phase: str, failures: dict[int, Failure], pending: dict[Any, int]) -> NoReturn:
        """Stop the group, and raise the error of the rank that failed first."""
        ready = (
            ray.wait(list(pending), num_returns=len(pending), timeout=GRACE_S)[0] if pending else []
        )
        for call in ready:
            if isinstance(outcome := _outcome(call), Failure):
                failures[pending[call]] = outcome
        # If Ray itself has died, that is the cause, and reading a heartbeat would block.
        require_own_gcs()
        # A death has no time. It counts as the earliest, since it makes its peers raise too.
        rank = min(failures, key=lambda rank: getattr(failures[rank], "time", 0))
        # `_kill` deletes the heartbeats.
        heartbeat = self._monitor.read()[rank]
        # No death was seen, so the workers can still finish what `before_shutdown` waits for.
        if isinstance(failures[rank], RemoteException):
            self.before_shutdown()
        self._kill()
        raise failure_error(
            failures[rank], rank, phase, self.locations[rank], self._log_file(rank), heartbeat.stack
        )

    def _log_file(self, rank: int) -> Path | None:
        return self._log_dir.absolute() / f"rank_{rank}.log" if self._log_dir else None


def rank_order(locations: list[Location], driver_node: str) -> list[int]:
    """Return the indices of `locations` in rank order: by node, the driver's first, and by GPU."""

    keys = [(one.node_id != driver_node, one.address, one.node_id, one.gpu) for one in locations]
    return sorted(range(len(locations)), key=keys.__getitem__)


def _outcome(call: Any) -> Any | RemoteException:
    """Return a finished call's result, or its `Failure`."""
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:  # An argument or a result that cannot be pickled.
        return RemoteException(
            f"{type(error.cause).__name__}: {error.cause}", error.traceback_str, time.time(), None
        )
    except ray.exceptions.RayError as error:
        return error
