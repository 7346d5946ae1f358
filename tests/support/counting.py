"""The real scheduler and replica loop in one process, on responses of set lengths and scores."""

import dataclasses
import json
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import numpy as np

from config.failures import Failure
from config.schema.environments import Membership
from rollout.batch import Finish, Prompt, objects
from rollout.engines.running import RunningRequest
from rollout.engines.settings import EngineSettings
from rollout.episodes import SingleTurnRequests
from rollout.replica import ReplicaRollout, SliceResult
from trainer.cluster.generator import Generator
from trainer.cluster.stop_signals import StopSignals
from trainer.curriculum.order import RunLength
from trainer.curriculum.stack import build_curriculum
from trainer.data.examples import Example
from trainer.data.identity import IDENTITY
from trainer.data.mixed_rows import MixedRows
from trainer.episodes.environment import environment_of
from trainer.episodes.places import own_snapshot, starting_snapshot
from trainer.episodes.scheduler import Scheduler
from trainer.storage.checkpoint import Checkpoint, CheckpointRecord, Progress


class CountingEngine:
    """Its response to a prompt [n] counts from 0 to below n, one token a step.

    A log-prob is minus the version.
    """

    def __init__(self):
        self.version, self.states, self.steps = None, {}, 0

    def add(self, request):
        assert request.prompt_ids[1:] == tuple(range(request.used_tokens))
        self.states[request.id] = RunningRequest(request)

    def step(self):
        self.steps += 1
        ended = []
        for state in self.states.values():
            token = state.request.used_tokens + len(state.tokens.token_ids)
            state.add_token(token, -self.version, self.version)
            if token + 1 == state.request.prompt_ids[0]:
                ended.append(state.completion(Finish.STOP))
        self.abort([completion.id for completion in ended])
        return ended

    def running(self, ids):
        return [self.states[key] for key in ids]

    def abort(self, ids):
        for key in ids:
            del self.states[key]


class CountingGroup:
    """A replica on each rank.

    A slice is as many steps as the rank's speed, and `version` is the trainer's.
    """

    def __init__(self, speeds):
        self.world_size, self.speeds, self.version = len(speeds), speeds, 0
        self.engines = [CountingEngine() for _ in speeds]
        self.rollouts = {}

    def sync_weights(self):
        for rollout in self.rollouts.values():
            rollout.requests.pause()
        for engine in self.engines:
            engine.version = self.version

    def start_call(self, method, arguments):
        [(rank, (order,))] = arguments.items()
        engine = self.engines[rank]
        if rank not in self.rollouts:
            self.rollouts[rank] = ReplicaRollout(
                engine, SingleTurnRequests(order.sampling, order.stream)
            )
        clock = SimpleNamespace(
            monotonic=lambda: engine.steps * 1.001 * order.seconds / self.speeds[rank]
        )
        with mock.patch("rollout.replica.time", clock):
            result = self.rollouts[rank].run(order)
        texts = objects([str(episode_id % 2) for episode_id in result.ended.ids.tolist()])
        call = Future()
        call.set_result(
            [SliceResult(result.ended.with_columns(texts=texts), result.work, result.paused)]
        )
        call.get = call.result
        return call

    def wait_for_any(self, calls, timeout_s):
        return calls[:1]


class Rows(list):
    """A prompt set of pairs: the length of the responses, and whether their scores differ."""

    split, has_only_rules, limit, membership = "train", True, 512, Membership()
    tokenizer = SimpleNamespace(
        stop_ids=(),
        backend=SimpleNamespace(decode=lambda ids: ""),
        decode=lambda rows: ["01"[n % 2] for n in range(len(rows))],
    )

    def __getitem__(self, row):
        length, has_signal = super().__getitem__(row)
        return Example("", [], "counting", has_signal, {"length": length})

    def encode(self, examples):
        return [[example.extra_info["length"]] for example in examples]

    def identities(self, rows=slice(None)):
        return np.arange(len(self)).astype(IDENTITY)[rows]

    def source_names(self, rows):
        return [self.membership.name] * len(rows) if self.membership.name else None

    def prompts(self, rows, examples):
        return [
            Prompt(key, np.array(ids), row, (), self.membership.name)
            for (key, row), ids in zip(rows.items(), self.encode(examples), strict=True)
        ]


class InstantRewards:
    """A reward pool that answers at once. A row with signal scores its responses by their text."""

    takes_batches, arguments, splits = False, frozenset(), 0

    def __init__(self):
        self.background, self.calls, self.fails_after = self, 0, float("inf")

    def wait_until_ready(self):
        pass

    def submit(self, samples, is_batch=False):
        self.calls += len(samples)
        futures = [Future() for _ in samples]
        for sample, future in zip(samples, futures, strict=True):
            score = float(sample["ground_truth"] and sample["solution_str"] == "1")
            future.set_result(
                Failure("The judge is down.") if self.calls > self.fails_after else {"score": score}
            )
        return futures


class SteppedGenerator(Generator):
    """Instead of a thread, it does the background's work at once and a set number of times."""

    def start_background(self, work):
        with mock.patch("time.sleep"):
            for _ in range(self.turns if self.runs_in_background else 0):
                work()


def counting_scheduler(config, rows, group, checkpoint=None, background_turns=None):
    """Separate engines get a real thread, unless `background_turns` says how much they do."""
    kind = Generator if background_turns is None else SteppedGenerator
    generator = kind(group, StopSignals(), EngineSettings.of(config, "hf"))
    generator.turns = background_turns
    rows = rows if isinstance(rows, dict) else {"": rows}
    mixed = MixedRows({name: rows[name] for name in config.by_environment})
    start = starting_snapshot(
        checkpoint, config, mixed, {}, dict.fromkeys(mixed.by_environment, ())
    )
    curricula, environments = {}, {}
    for name, own in config.by_environment.items():
        own_rows = mixed.by_environment[name]
        own_rows.membership = own.membership
        curricula[name] = build_curriculum(own, own_rows, own_snapshot(start, name))
        environments[name] = environment_of(own, own_rows, InstantRewards())
    length = RunLength(len(mixed), config.data.train_batch_size, config.trainer)
    return Scheduler(
        config, length, curricula, environments, generator, lambda: group.version, start
    )


def stored(snapshot, folder):
    """Return a checkpoint that holds only this snapshot."""
    snapshot.write(folder)
    progress = Progress.of(json.loads(json.dumps(dataclasses.asdict(snapshot.progress))))
    return Checkpoint(folder, CheckpointRecord("run", progress, {}, {}, {}))
