"""Timed stand-ins for a cluster's workers, under the real loop, scheduler and reward pool.

The driver's own time passes for real. Whenever it would wait for a stand-in, a virtual clock skips
ahead instead. What goes to a stand-in is pickled, as Ray would.
"""

import json
import math
import pickle
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.sides import tandem_overrides
from config.load import load_config
from config.schema import ACTOR, ROLLOUT, Config
from reward.client import RewardClient
from rollout.batch import SAMPLE_BITS, Array, Batch, Finish, RoutedExperts, objects
from rollout.engines.settings import EngineSettings
from rollout.replica import EngineWork, Slice, SliceResult
from tandem_internal.machine import collect_garbage_less_often
from trainer.algorithms.registry import roles_of
from trainer.cluster.generator import Generator
from trainer.cluster.micro_batches import planned_tokens
from trainer.cluster.models import Models
from trainer.cluster.start import Workers
from trainer.cluster.stop_signals import StopSignals
from trainer.memory.budgets import MicroBatchLimits
from trainer.monitoring.history import History
from trainer.run.launch import launch
from workers.models.info import ModelInfo
from workers.optim.learner import UpdateReport

SEVEN_BILLION = ModelInfo(
    "flash_attn", None, token_flops=13e9, head_flops=1e9, key_flops=4e5, device_flops=7e14
)
CHOICES = (48, 8)
"""The blocks of Qwen3-30B-A3B, and the experts that each chooses for a token."""
Lengths = Callable[[int], int]
"""A function from an episode's id to the length of its response."""


@dataclass(frozen=True)
class Speeds:
    """Assumed times, roughly those of a 7B model on an H100."""

    latency_s: float = 0.012
    sequence_s: float = 0.00015
    """What each sequence adds to a step of decoding."""
    prefill_token_s: float = 1 / 30000
    trained_token_s: float = 1 / 9500
    transfer_s: float = 6.0


class Clock:
    """Real time, plus the waits that were skipped, minus what the stand-ins have computed."""

    def __init__(self) -> None:
        self.stand_ins_cpu_s = self._skipped_s = 0.0
        self._main_waits_until: float | None = None
        self._has_arrived = threading.Event()

    def monotonic(self) -> float:
        return time.perf_counter() + self._skipped_s

    perf_counter = monotonic

    def sleep(self, seconds: float) -> None:
        """Skip ahead. The background thread may do so only while the main thread waits too."""
        if threading.current_thread() is threading.main_thread():
            self._skipped_s += max(0, seconds)
        elif (until := self._main_waits_until) is None:
            time.sleep(max(0, min(seconds, 0.02)))
        else:
            self._skipped_s += max(0, min(seconds, until - self.monotonic()))
            if self.monotonic() >= until:
                self._main_waits_until = None
                self._has_arrived.set()

    def sleep_beside_background(self, seconds: float) -> None:
        self._has_arrived.clear()
        self._main_waits_until = self.monotonic() + seconds
        assert self._has_arrived.wait(600), "the background thread has stopped"

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._skipped_s -= time.thread_time() - start
        self.stand_ins_cpu_s += time.thread_time() - start


@dataclass(frozen=True, eq=False)
class TimedCall:
    clock: Clock
    ends_at: float
    result: Any

    def get(self) -> list[Any]:
        while (remaining_s := self.ends_at - self.clock.monotonic()) > 0:
            self.clock.sleep(remaining_s)
        return [self.result]


class TimedEngine:
    """A replica that decodes its oldest `most_sequences` requests together.

    It prefills them again after a pause.
    """

    def __init__(
        self, speeds: Speeds, most_sequences: int, lengths: Lengths, records_experts: bool
    ) -> None:
        self.free_at, self.version, self.tokens = 0.0, 0, 0
        self._speeds, self._most, self._lengths = speeds, most_sequences, lengths
        self._versions: dict[int, Counter[int]] = {}
        """For each request, the number of tokens that each version has sampled."""
        self._ids, self._sampled, self._wanted = np.zeros((3, 0), dtype=np.int64)
        self._counted = self._sampled.copy()
        self._prefill_s, self._records_experts = 0.0, records_experts

    def load(self, version: int) -> None:
        self._count_versions(np.arange(len(self._ids)))
        self.version, self._prefill_s = version, self._sampled.sum() * self._speeds.prefill_token_s

    def run(self, order: Slice) -> tuple[float, SliceResult]:
        """Return how long the slice takes, and its result."""
        self._add([episode.id for episode in order.started])
        self._keep(~np.isin(self._ids, order.cancelled))
        seconds = min(self._prefill_s, order.seconds)
        self._prefill_s -= seconds
        work, ended, groups = EngineWork(), [], 0
        while len(self._ids) and seconds < order.seconds and groups < order.groups:
            running = min(len(self._ids), self._most)
            step_s = self._speeds.latency_s + running * self._speeds.sequence_s
            steps = min(
                (self._wanted - self._sampled)[:running].min(),
                math.ceil((order.seconds - seconds) / step_s),
            )
            self._sampled[:running] += steps
            seconds += steps * step_s
            work += EngineWork(0, int(steps), int(steps) * running, step_s)
            if (is_over := self._sampled == self._wanted).any():
                ended.append(self._rows(np.flatnonzero(is_over), Finish.STOP))
                self._keep(~is_over)
                groups += len({*ended[-1].groups.tolist()} - {*(self._ids >> SAMPLE_BITS).tolist()})
        work.seconds, self.tokens = seconds, self.tokens + work.tokens
        paused = self._rows(np.arange(len(self._ids)), Finish.PAUSED) if order.pauses else None
        return seconds, SliceResult(Batch.concat(ended) if ended else NO_ROWS, work, paused)

    def _add(self, ids: list[int]) -> None:
        if ids:
            self._ids = np.append(self._ids, ids)
            self._wanted = np.append(self._wanted, list(map(self._lengths, ids)))
            self._sampled, self._counted = (
                np.append(old, [0] * len(ids)) for old in (self._sampled, self._counted)
            )

    def _keep(self, kept: Array) -> None:
        columns = self._ids, self._sampled, self._wanted, self._counted
        self._ids, self._sampled, self._wanted, self._counted = (column[kept] for column in columns)

    def _count_versions(self, rows: Array) -> None:
        for row in rows:
            self._versions.setdefault(self._ids[row], Counter())[self.version] += (
                self._sampled[row] - self._counted[row]
            )
        self._counted[rows] = self._sampled[rows]

    def _rows(self, rows: Array, finish: Finish) -> Batch:
        self._count_versions(rows)
        ids, lengths = self._ids[rows], self._sampled[rows]
        pairs = [span for key in ids for span in self._versions[key].items()]
        spans = np.array(pairs, dtype=np.int32).reshape(-1, 2)
        texts = [
            f"{key:8d}" * (length // 2) if finish == Finish.STOP else ""
            for key, length in zip(ids, lengths, strict=True)
        ]
        choices: Any = None
        if self._records_experts:
            choices = objects(
                [RoutedExperts(np.ones((length, *CHOICES), np.uint8)) for length in lengths]
            )
        return Batch(
            {},
            ids,
            lengths,
            np.full(len(ids), finish, dtype=np.int8),
            token_ids=np.ones(lengths.sum(), dtype=np.int32),
            mask=np.ones(lengths.sum(), dtype=bool),
            texts=objects(texts),
            sampler_log_probs=-np.random.default_rng(0).random(lengths.sum(), dtype=np.float32),
            weight_versions=np.repeat(*spans.T),
            routed_experts=choices,
        )


NO_ROWS = Batch.of_rows([])


class StandIns:
    """A worker group with a `TimedEngine` on each rank.

    It also trains, on as many ranks as the config says.
    """

    def __init__(
        self, config: Config, ranks: int, speeds: Speeds, lengths: Lengths, clock: Clock
    ) -> None:
        self.world_size, self.calls, self.version = ranks, 0, 0
        self._object_store = memoryview(bytearray(2**26))
        records = config.actor.router_replay.mode == "R3"
        self.engines = [
            TimedEngine(speeds, config.rollout.max_num_seqs, lengths, records) for _ in range(ranks)
        ]
        self._is_separate, self._speeds, self._clock = config.has_separate_engines, speeds, clock

    def __getattr__(self, method: str) -> Callable[..., list[Any]]:
        """Answer the calls that carry no rows."""
        return lambda *_: [({}, [])] * self.world_size

    def sync_weights(self) -> None:
        if self.engines[0].version != self.version:
            self._clock.sleep(
                max(engine.free_at for engine in self.engines) - self._clock.monotonic()
            )
            self._clock.sleep(self._speeds.transfer_s)
            with self._clock.standing_in():
                for engine in self.engines:
                    engine.load(self.version)

    def start_call(self, method: str, arguments: Mapping[int, tuple[Slice]]) -> TimedCall:
        [(rank, (order,))], self.calls = arguments.items(), self.calls + 1
        engine = self.engines[rank]
        seconds, result = self._remotely(engine.run, order)
        engine.free_at = max(engine.free_at, self._clock.monotonic()) + seconds
        return TimedCall(self._clock, engine.free_at, result)

    def wait_for_any(self, calls: Sequence[TimedCall], timeout_s: float) -> list[TimedCall]:
        self._clock.sleep(
            min(min(call.ends_at for call in calls) - self._clock.monotonic(), timeout_s)
        )
        now = self._clock.monotonic()
        return [call for call in calls if call.ends_at <= now]

    def forward(self, work: list[list[Batch]], *_: Any) -> list[list[Batch]]:
        return [list(map(_measured, micro_batches)) for micro_batches in work]

    def forward_backward(self, work: list[list[Batch]], *_: Any) -> list[tuple[list[Batch], int]]:
        results = [self._remotely(_backward, micro_batches) for micro_batches in work]
        tokens = max(sum(len(rows.mask) for rows in micro_batches) for micro_batches in work)
        sleep = self._clock.sleep_beside_background if self._is_separate else self._clock.sleep
        sleep(tokens * self._speeds.trained_token_s)
        return results

    def optim_step(self, *_: Any) -> list[UpdateReport]:
        self.version += 1
        return [UpdateReport(grad_norms=[1.0], version=self.version)] * self.world_size

    def _copy_to_store(self, buffer: pickle.PickleBuffer) -> None:
        self._object_store[: len(buffer.raw())] = buffer.raw()

    def _remotely(self, work: Callable[..., Any], *arguments: Any) -> Any:
        pickle.dumps(arguments, protocol=5, buffer_callback=self._copy_to_store)
        with self._clock.standing_in():
            # Ray hands arrays back as views of its shared memory, without a copy.
            buffers: list[pickle.PickleBuffer] = []
            answer = pickle.dumps(work(*arguments), protocol=5, buffer_callback=buffers.append)
        return pickle.loads(answer, buffers=buffers)


def _backward(micro_batches: list[Batch]) -> tuple[list[Batch], int]:
    return list(map(_measured, micro_batches)), sum(map(planned_tokens, micro_batches))


def _measured(rows: Batch) -> Batch:
    old, entropy = np.random.default_rng(0).random((2, len(rows.mask)), dtype=np.float32)
    return rows.only().with_columns(old_log_probs=-old, entropy=entropy)


def _score_at_once(
    scoring: RewardClient, samples: list[Any], submit: Any = RewardClient.submit, **options: Any
) -> Any:
    """Wait for the rewards, which take real time, so that the clock does not skip past them."""
    futures = submit(scoring, samples, **options)
    wait(futures)
    return futures


def simulate(overrides: list[str], devices: int, speeds: Speeds, lengths: Lengths) -> History:
    """Train on stand-ins.

    Each step also logs, under `driver/`, its CPU time and its calls to the engines.
    """
    collect_garbage_less_often()  # Every command does so.
    with tempfile.TemporaryDirectory() as name:
        folder, clock = Path(name), Clock()
        options = [
            f"data.train_files={folder}/train.json",
            f"{ACTOR}.ppo_max_token_len_per_gpu=32768",
            "trainer.logger=[]",
            f"{ROLLOUT}.name=hf",
            "trainer.model_check=skip",
            "actor_rollout_ref.model.override_config.max_position_embeddings=1000000",
        ]
        config = load_config([*tandem_overrides("dense", folder), *options, *overrides])
        numbers = range(config.data.train_batch_size)
        (folder / "train.json").write_text(
            json.dumps([{"prompt": f"Question {n}. " * 20, "data_source": "hash"} for n in numbers])
        )
        with (
            mock.patch(
                "trainer.run.job.start_workers",
                return_value=_workers(config, devices, speeds, lengths, clock),
            ),
            # No model is run.
            mock.patch("trainer.checks.models.expert_problems", return_value=()),
            mock.patch.object(RewardClient, "submit", _score_at_once),
            mock.patch("trainer.cluster.rollout.time", clock),
            mock.patch("trainer.monitoring.meter.time", clock),
        ):
            launch(config)
        return History.of(folder)


@contextmanager
def _workers(
    config: Config, devices: int, speeds: Speeds, lengths: Lengths, clock: Clock
) -> Iterator[Workers]:
    generating = config.rollout.devices
    trainer: Any = StandIns(config, devices - generating, speeds, lengths, clock)
    engines: Any = StandIns(config, generating, speeds, lengths, clock) if generating else trainer
    training = Models(
        trainer,
        StopSignals(),
        roles_of(config),
        {"actor": SEVEN_BILLION},
        MicroBatchLimits.of(config, roles_of(config)),
    )
    last = [0.0, 0, 0]

    def status() -> list[Any]:
        engines.version = trainer.version
        totals = [
            time.process_time() - clock.stand_ins_cpu_s,
            engines.calls,
            sum(one.tokens for one in engines.engines),
        ]
        metrics = {
            f"driver/{key}": now - before
            for key, now, before in zip(("cpu_s", "calls", "tokens"), totals, last, strict=True)
        }
        last[:] = totals
        return [(metrics, [])]

    trainer.status = status
    generator = Generator(engines, training.stop, EngineSettings.of(config, "hf"))
    with closing(generator):
        yield Workers(config, trainer, training, generator)
