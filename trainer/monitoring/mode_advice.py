"""Estimate from a run's own timings how long a step would take in each mode, and with each split of
its devices.

An engine's step costs a fixed latency, plus a time for each sequence in it. A synchronous step pays
that latency for every token of its longest response. An asynchronous one keeps a steady number of
episodes in flight, so by Little's law it finishes them at that number over the time that one takes.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from config.schema import MODE, ROLLOUT

Series = dict[int, float]
# A smaller gain is within the error of the estimate.
NOTABLE_GAIN = 1.1
FEWEST_STEPS = 3
# A group's responses are taken to share this much of the excess length of its longest.
GROUP_LIKENESS = 0.7
# This share of an unfinished group's episodes is taken to be running. The others wait for the
# longest.
RUNNING_SHARE = 0.6
ASYNC_MODES = ("colocate_async", "separate_async")
TRAINING_PHASES = ("old_log_prob", "ref", "values", "adv", "update_actor", "update_critic")


@dataclass(frozen=True)
class Layout:
    """A mode, with the devices that it keeps for generation alone."""

    mode: str
    generating: int = 0


@dataclass(frozen=True)
class StepModel:
    """The work of a typical step, in a form that does not depend on the mode."""

    devices: int
    replica_size: int
    group_size: int
    batch_size: int
    episodes: float
    """The episodes that a step samples, which dynamic sampling makes more than the `batch_size`."""
    batches_in_flight: dict[str, float]
    """How many batches each asynchronous mode has unfinished, on average."""
    most_sequences: int
    tokens: float
    longest_response: float
    latency_s: float
    token_s: float
    """The time that one more sequence adds to an engine's step."""
    mean_wait_s: float
    longest_wait_s: float
    """The longest time that an episode spent in its tools."""
    training_device_s: float
    sync_s: float
    steps_allowed: float
    """The steps that one group may take, by the bound on staleness."""

    def step_seconds(self, layout: Layout) -> float:
        training_s = self.training_device_s / (self.devices - layout.generating)
        replicas = (layout.generating or self.devices) / self.replica_size
        if layout.mode == "sync":
            return self._sync_generation_s(replicas) + training_s + self.sync_s
        if layout.mode == "colocate_async":  # Tools go on during the update.
            generation_s = self._async_generation_s(layout, replicas, pause_s=training_s)
            return min(generation_s, self._sync_generation_s(replicas)) + training_s + self.sync_s
        return max(self._async_generation_s(layout, replicas), training_s) + self.sync_s

    def layouts(self) -> list[Layout]:
        splits = range(self.replica_size, self.devices, self.replica_size)
        colocated = ["sync", "colocate_async"] if self.devices % self.replica_size == 0 else []
        return [
            *map(Layout, colocated),
            *(Layout("separate_async", generating) for generating in splits),
        ]

    def _sync_generation_s(self, replicas: float) -> float:
        # The slowest replica has the longest response, and with it a group whose others are mostly
        # long too.
        excess = (
            GROUP_LIKENESS * self.group_size * (self.longest_response - self.tokens / self.episodes)
        )
        tokens = self.tokens / replicas + excess * (1 - 1 / replicas)
        queued_share = max(0, 1 - self.most_sequences * replicas / self.episodes)
        engine_steps = self.longest_response + queued_share * tokens / self.most_sequences
        busy_s = engine_steps * self.latency_s + tokens * self.token_s
        return max(busy_s + self.mean_wait_s, self._longest_episode_s(sequences=1))

    def _async_generation_s(self, layout: Layout, replicas: float, pause_s: float = 0) -> float:
        length = self.tokens / self.episodes
        running_share = RUNNING_SHARE if self.group_size > 1 else 1
        in_flight = self.batches_in_flight[layout.mode] * self.batch_size * running_share / replicas
        sequences, seconds = in_flight, 0.0
        # The number of sequences in the engine and the time of a step depend on each other.
        for _ in range(20):
            in_engine_s = length * (self.latency_s + self.token_s * sequences)
            unpaused_share = seconds / (seconds + pause_s) if seconds else 1
            episode_s = in_engine_s + self.mean_wait_s * unpaused_share
            sequences = min(in_flight * in_engine_s / episode_s, self.most_sequences)
            seconds = self.episodes / replicas * in_engine_s / sequences
        return max(seconds, self._longest_episode_s(sequences) / self.steps_allowed - pause_s)

    def _longest_episode_s(self, sequences: float) -> float:
        """Return about how long the slowest episode takes: the one with the most tokens, or with
        the longest waits."""
        token_s = self.latency_s + self.token_s * sequences
        by_length = self.longest_response * token_s + self.mean_wait_s
        return max(by_length, self.tokens / self.episodes * token_s + self.longest_wait_s)


def step_model(
    settings: dict[str, Any], metrics: dict[str, Series]
) -> tuple[StepModel, Layout] | None:
    """Return a run's model and its layout, or None if it has too few steps.

    The first is left out, as it warms up.
    """
    steps = sorted(metrics.get("perf/engine/busy_s", {}))[1:]
    latencies = metrics.get("perf/engine/token_latency_s", {})
    if len(steps) < FEWEST_STEPS - 1:
        return None

    def mean(name: str) -> float:
        return statistics.fmean(metrics.get(name, {}).get(step, 0) for step in steps)

    mode, size = settings[MODE], settings[f"{ROLLOUT}.tensor_model_parallel_size"]
    replicas, devices = (
        metrics[name][steps[-1]] for name in ("perf/engine/replicas", "perf/devices")
    )
    layout = Layout(mode, int(replicas * size) if mode == "separate_async" else 0)
    tokens, busy_s = mean("perf/engine/tokens"), mean("perf/engine/busy_s")
    latency_s = min([*latencies.values(), busy_s / max(mean("perf/engine/steps"), 1)])
    batch = settings["data.train_batch_size"] * settings[f"{ROLLOUT}.n"]
    shared, separate = (settings[f"trainer.v1.{name}.num_warmup_batches"] for name in ASYNC_MODES)
    if not tokens:
        return None
    model = StepModel(
        devices=int(devices),
        replica_size=size,
        group_size=settings[f"{ROLLOUT}.n"],
        episodes=batch / max(1 - mean("train/filtered_groups_ratio"), 0.01),
        batch_size=batch,
        # On shared devices, half of the step's own batch has ended. Separate ones also run while it
        # is trained.
        batches_in_flight=dict(
            zip(ASYNC_MODES, (shared + 0.5, max(separate - 0.5, 0.25)), strict=True)
        ),
        most_sequences=settings[f"{ROLLOUT}.max_num_seqs"],
        tokens=tokens * replicas,
        longest_response=mean("response_length/max"),
        latency_s=latency_s,
        token_s=(busy_s - latency_s * mean("perf/engine/steps")) / tokens,
        mean_wait_s=mean("timing_s/agent_loop/tool_calls/mean"),
        longest_wait_s=mean("timing_s/agent_loop/tool_calls/max"),
        training_device_s=sum(mean(f"timing_s/{phase}") for phase in TRAINING_PHASES)
        * (devices - layout.generating),
        sync_s=mean("timing_s/update_weights"),
        steps_allowed=settings["trainer.v1.sampler.max_off_policy_threshold"] or float("inf"),
    )
    return model, layout


def mode_advice(settings: dict[str, Any], metrics: dict[str, Series]) -> Iterator[str]:
    """Yield a line on the mode and the split of the run's devices that should be fastest, if the
    run tells enough."""
    if not (found := step_model(settings, metrics)):
        return
    model, current = found
    best = min(model.layouts(), key=model.step_seconds)
    gain = model.step_seconds(current) / model.step_seconds(best)
    if gain < NOTABLE_GAIN:
        yield (
            f"By these timings, no other mode or split of the {model.devices} device(s) should be "
            "notably faster."
        )
        return
    split = (
        f", with {model.devices - best.generating} device(s) that train and {best.generating} that "
        "generate,"
    )
    yield (
        f"By these timings, {MODE}={best.mode}{split if best.generating else ''} should be "
        f"fastest: about {gain:.1f} times as fast as this run."
    )
