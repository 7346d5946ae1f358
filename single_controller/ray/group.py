"""A group of workers, called as one."""

import functools
import inspect
import time
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import ray
from ray.util.placement_group import remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from config.errors import UserError, first_line
from single_controller.base.decorator import Arguments, Dispatch, Execute, Registration, arguments_by_rank
from single_controller.base.errors import WAIT_KEY
from single_controller.base.group import Location, Timeout
from single_controller.ray.failure import Failure, culprit, explain, stall, startup_timeout
from single_controller.ray.heartbeat import HeartbeatMonitor
from single_controller.ray.host import Host, Raised
from single_controller.ray.pool import RayResourcePool

POLL_S = 1.0
# After one rank fails, how long the others get to report a failure that came before it.
GRACE_S = 2.0


class RayClassWithInitArgs:
    def __init__(self, cls: Any, *args: Any, **kwargs: Any) -> None:
        # verl's users put @ray.remote on their worker classes.
        self.cls = cls.__ray_metadata__.modified_class.__bases__[0] if hasattr(cls, "__ray_metadata__") else cls
        self.factory = functools.partial(self.cls, *args, **kwargs)


class PendingCall:
    """The result of a method registered with `blocking=False`."""

    def __init__(self, get: Callable[[], Any]) -> None:
        self.get = get


class RayWorkerGroup:
    """Starts one worker per slot of the pool. Their registered methods become methods of the group.

    The first failure of any worker stops them all and raises `WorkerError`.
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
    ) -> None:
        """`prepare` runs in each process before the worker's class is imported. Its results become `prepared`."""
        if not ray.is_initialized():
            raise RuntimeError("Ray is not running. Build the group within `with single_controller.ray.connect():`.")
        self.world_size = resource_pool.world_size
        self._log_dir = log_dir
        self._hosts: list[Any] = []
        self.watch = HeartbeatMonitor(self.world_size)
        self.should_interrupt: Callable[[], bool] = lambda: False
        self.on_progress: Callable[[int], None] | None = None
        self.before_shutdown: Callable[[], Any] = lambda: None
        self._reservation = resource_pool.reserve(ray_wait_register_center_timeout)
        try:
            self._start_hosts(resource_pool, ray_wait_register_center_timeout)
            self.watch.timeout = import_timeout or Timeout(ray_wait_register_center_timeout, WAIT_KEY, announces=True)
            self._set_up_hosts(worker_env or {})
            self.prepared = self._run_on_hosts("prepare", prepare)
            self._run_on_hosts("start-up", ray_cls_with_init.factory, is_factory=True)
            self.watch.timeout = Timeout()
        except BaseException:
            self.shutdown()
            raise
        for name, method in inspect.getmembers(ray_cls_with_init.cls, lambda member: hasattr(member, "registration")):
            setattr(self, name, functools.partial(self._call, name, method.registration))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The workers have no method {name} that is marked with @register.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.shutdown()

    def execute_all_sync(self, method_name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._call(method_name, Registration(Dispatch.ALL_TO_ALL, Execute.ALL, True), *args, **kwargs)

    def execute_rank_zero_sync(self, method_name: str, *args: Any, **kwargs: Any) -> Any:
        return self._call(method_name, Registration(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO, True), *args, **kwargs)

    def set_timeout(self, timeout: Timeout) -> None:
        self.watch.timeout = timeout

    def check_alive(self, phase: str) -> None:
        """Notice a death while the workers are idle."""
        self._collect(phase, {rank: host.ping.remote() for rank, host in enumerate(self._hosts)})

    def shutdown(self) -> None:
        if self._hosts:
            self.before_shutdown()
        self._kill()

    def _kill(self) -> None:
        hosts, self._hosts = self._hosts, []
        for host in hosts:
            ray.kill(host)
        if hosts:
            remove_placement_group(self._reservation)
            self.watch.close()

    def _start_hosts(self, pool: RayResourcePool, timeout_s: float) -> None:
        remote_host = ray.remote(num_cpus=0, num_gpus=int(pool.use_gpu), max_restarts=0)(Host)
        for bundle, count in enumerate(pool.process_on_nodes):
            strategy = PlacementGroupSchedulingStrategy(self._reservation, placement_group_bundle_index=bundle)
            self._hosts += [remote_host.options(scheduling_strategy=strategy).remote() for _ in range(count)]
        answers = [host.locate.remote() for host in self._hosts]
        _, late = ray.wait(answers, num_returns=len(answers), timeout=timeout_s)
        if late:
            raise startup_timeout(sorted(map(answers.index, late)), timeout_s)
        try:
            locations: list[Location] = ray.get(answers)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1:] or [first_line(error)]
            raise UserError(f"A worker could not start: {cause[0]} Install Tandem on every node.") from None
        order = rank_order(locations, ray.get_runtime_context().get_node_id())
        self._hosts = [self._hosts[index] for index in order]
        self.locations = [locations[index] for index in order]

    def _set_up_hosts(self, environment: Mapping[str, str]) -> None:
        [rendezvous] = self._collect("start-up", {0: self._hosts[0].rendezvous.remote()})
        sharing = Counter(location.node_id for location in self.locations)
        calls = {}
        for rank, (host, location) in enumerate(zip(self._hosts, self.locations, strict=True)):
            threads = str(max(1, location.cores // sharing[location.node_id]))
            identity = {
                "RANK": str(rank),
                "WORLD_SIZE": str(self.world_size),
                "LOCAL_WORLD_SIZE": str(sharing[location.node_id]),
                **rendezvous,
            }
            variables = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, **environment, **identity}
            calls[rank] = host.set_up.remote(variables, Path.cwd(), self._log_file(rank), self.watch.channel)
        self._collect("start-up", calls)

    def _run_on_hosts(self, phase: str, function: Callable[[], Any], is_factory: bool = False) -> list[Any]:
        pickled = ray.cloudpickle.dumps(function)
        return self._collect(
            phase, {rank: host.run.remote(pickled, is_factory) for rank, host in enumerate(self._hosts)}
        )

    def _call(self, method: str, registration: Registration, /, *args: Any, **kwargs: Any) -> Any:
        if not self._hosts:
            raise RuntimeError(f"Cannot call {method}: this worker group has been stopped.")
        alone = registration.execute is Execute.RANK_ZERO
        arguments: list[Arguments] = (
            [(args, kwargs)] if alone else arguments_by_rank(registration.dispatch, self.world_size, args, kwargs)
        )
        calls = {rank: self._hosts[rank].call.remote(method, *own) for rank, own in enumerate(arguments)}

        def get() -> Any:
            results = self._collect(method, calls)
            return results[0] if alone else results

        return get() if registration.blocking else PendingCall(get)

    def _collect(self, phase: str, calls: dict[int, Any]) -> list[Any]:
        self.watch.begin()
        pending = {call: rank for rank, call in calls.items()}
        results: dict[int, Any] = {}
        while len(results) < len(calls):
            if self.should_interrupt():
                self.watch.interrupt()
            if laggards := self.watch.laggards(phase, sorted(calls.keys() - results.keys())):
                self._kill()
                raise stall(laggards, phase, self.watch, self.locations)
            ready, _ = ray.wait(list(pending), timeout=POLL_S)
            for call in ready:
                rank, outcome = pending.pop(call), _outcome(call)
                if isinstance(outcome, Failure):
                    self._fail(phase, {rank: outcome}, pending)
                if call == calls.get(rank):
                    results[rank] = outcome
            if not ready:
                if self.on_progress:  # By now, every pulse is of this call.
                    self.on_progress(sum(heartbeat.units_done for heartbeat in self.watch.read()))
                # A rank that has already answered can still die while the others work.
                idle = set(range(len(self._hosts))) - set(pending.values())
                pending |= {self._hosts[rank].ping.remote(): rank for rank in idle}
        return [results[rank] for rank in calls]

    def _fail(self, phase: str, failures: dict[int, Failure], pending: dict[Any, int]) -> NoReturn:
        for call in ray.wait(list(pending), num_returns=len(pending), timeout=GRACE_S)[0] if pending else ():
            if isinstance(outcome := _outcome(call), Failure):
                failures[pending[call]] = outcome
        rank = culprit(failures)
        heartbeat = self.watch.read()[rank]
        if isinstance(failures[rank], Raised):
            self.before_shutdown()
        self._kill()
        raise explain(failures[rank], rank, phase, self.locations[rank], self._log_file(rank), heartbeat.stack)

    def _log_file(self, rank: int) -> Path | None:
        return self._log_dir.absolute() / f"rank_{rank}.log" if self._log_dir else None


def rank_order(locations: list[Location], driver_node: str) -> list[int]:
    """Node by node, the driver's first, and by GPU within a node."""

    def place(index: int) -> tuple[bool, str, str, int]:
        location = locations[index]
        return location.node_id != driver_node, location.address, location.node_id, location.gpu

    return sorted(range(len(locations)), key=place)


def _outcome(call: Any) -> Any | Raised:
    try:
        return ray.get(call)
    except ray.exceptions.RayTaskError as error:  # An argument or a result that cannot be pickled.
        return Raised(f"{type(error.cause).__name__}: {error.cause}", error.traceback_str, time.time(), None)
    except ray.exceptions.RayError as error:
        return error
