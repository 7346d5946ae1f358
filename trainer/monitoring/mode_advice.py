"""Estimate from a run's timings how long a step would take in each mode and split of its devices.

An engine's step costs a fixed latency, plus a time for each sequence in it. A synchronous step pays
that latency for every token of its longest response. An asynchronous one keeps a steady number of
episodes in flight, so by Little's law it finishes them at that number over the time that one takes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from config.schema import MODE, ROLLOUT
from config.schema.environments import split_key

Series = dict[int, float]
Layout = tuple[str, int]
"""A mode, with the devices that it keeps for generation alone."""
# A smaller gain is within the error of the estimate.
NOTABLE_GAIN = 1.1
# A group's responses are taken to share this much of the excess length of its longest.
GROUP_LIKENESS = 0.7
# This share of an unfinished group's episodes is taken to be running.
RUNNING_SHARE = 0.6
TRAINING_PHASES = ("old_log_prob", "ref", "values", "adv", "update_actor", "update_critic")


class _Generation:
    """What a typical step generates, in a form that does not depend on the mode."""

    def __init__(self, settings: dict[str, Any], step: dict[str, float], latency_s: float) -> None:
        self.group_size = settings[f"{ROLLOUT}.n"]
        self.most_sequences = settings[f"{ROLLOUT}.max_num_seqs"]
        self.steps_allowed = settings["trainer.v1.sampler.max_off_policy_threshold"] or math.inf
        self.batch = settings["data.train_batch_size"] * self.group_size
        self.episodes = self.batch / max(1 - step["train/filtered_groups_ratio"], 0.01)
        self.length = step["perf/engine/tokens"] * step["perf/engine/replicas"] / self.episodes
        self.longest = step["response_length/max"]
        self.wait_s = step["timing_s/agent_loop/tool_calls/mean"]
        self.longest_wait_s = step["timing_s/agent_loop/tool_calls/max"]
        self.latency_s = latency_s
        beyond_latency_s = step["perf/engine/busy_s"] - latency_s * step["perf/engine/steps"]
        self.sequence_s = beyond_latency_s / step["perf/engine/tokens"]

    def sync_seconds(self, replicas: float) -> float:
        # The slowest replica has the longest response, whose siblings are mostly long too.
        excess = GROUP_LIKENESS * self.group_size * (self.longest - self.length)
        tokens = self.length * self.episodes / replicas + excess * (1 - 1 / replicas)
        queued_share = max(0, 1 - self.most_sequences * replicas / self.episodes)
        engine_steps = self.longest + queued_share * tokens / self.most_sequences
        busy_s = engine_steps * self.latency_s + tokens * self.sequence_s
        return max(busy_s + self.wait_s, self._slowest_episode_s(sequences=1))

    def async_seconds(self, replicas: float, batches: float, pause_s: float = 0) -> float:
        """`batches` are unfinished on average. Tools go on while engines stop for `pause_s`."""
        running_share = RUNNING_SHARE if self.group_size > 1 else 1
        sequences = in_flight = batches * self.batch * running_share / replicas
        seconds = 0.0
        # The number of sequences in the engine and the time of a step depend on each other.
        for _ in range(20):
            in_engine_s = self.length * (self.latency_s + self.sequence_s * sequences)
            unpaused_share = seconds / (seconds + pause_s) if seconds else 1
            episode_s = in_engine_s + self.wait_s * unpaused_share
            sequences = min(in_flight * in_engine_s / episode_s, self.most_sequences)
            seconds = self.episodes / replicas * in_engine_s / sequences
        return max(seconds, self._slowest_episode_s(sequences) / self.steps_allowed - pause_s)

    def _slowest_episode_s(self, sequences: float) -> float:
        """Return the time of the episode with the most tokens, or with the longest waits."""
        token_s = self.latency_s + self.sequence_s * sequences
        by_length = self.longest * token_s + self.wait_s
        return max(by_length, self.length * token_s + self.longest_wait_s)


def step_seconds(settings: dict[str, Any], metrics: dict[str, Series]) -> dict[Layout, float]:
    """Return a step's time in each layout, the run's own first. It takes three steps to tell."""
    steps = sorted(metrics.get("perf/engine/busy_s", {}))[1:]  # The first one warms up.
    step: defaultdict[str, float] = defaultdict(float)
    for name, series in metrics.items():
        step[name] = sum(series.get(number, 0) for number in steps) / max(len(steps), 1)
    # The estimate assumes one kind of episode.
    is_mix = any(split_key(key)[0] for key in settings)
    if is_mix or len(steps) < 2 or not step["perf/engine/tokens"]:
        return {}
    mean_step_s = step["perf/engine/busy_s"] / max(step["perf/engine/steps"], 1)
    latency_s = min([mean_step_s, *metrics.get("perf/engine/token_latency_s", {}).values()])
    generation = _Generation(settings, step, latency_s)
    devices = int(metrics["perf/devices"][steps[-1]])
    size = settings[f"{ROLLOUT}.tensor_model_parallel_size"]
    replicas = int(metrics["perf/engine/replicas"][steps[-1]])
    apart = replicas * size if settings[MODE] == "separate_async" else 0
    update_work = (devices - apart) * sum(step[f"timing_s/{phase}"] for phase in TRAINING_PHASES)
    times = {(settings[MODE], apart): math.inf}
    if devices % size == 0:
        update_s = update_work / devices
        times["sync", 0] = generation.sync_seconds(devices / size) + update_s
        # Half of the step's own batch has ended.
        batches = settings["trainer.v1.colocate_async.num_warmup_batches"] + 0.5
        async_s = generation.async_seconds(devices / size, batches, pause_s=update_s)
        times["colocate_async", 0] = min(async_s + update_s, times["sync", 0])
    # Separate engines also run while the step's own batch is trained.
    batches = max(settings["trainer.v1.separate_async.num_warmup_batches"] - 0.5, 0.25)
    for count in range(size, devices, size):
        async_s = generation.async_seconds(count / size, batches)
        times["separate_async", count] = max(async_s, update_work / (devices - count))
    return {layout: time + step["timing_s/update_weights"] for layout, time in times.items()}


def mode_advice(settings: dict[str, Any], metrics: dict[str, Series]) -> Iterator[str]:
    """Yield a line on the mode and the split that should be fastest, if the run tells enough."""
    if not (times := step_seconds(settings, metrics)):
        return
    mode, generating = min(times, key=lambda layout: times[layout])
    gain = next(iter(times.values())) / times[mode, generating]
    _, devices = max(metrics["perf/devices"].items())
    if gain < NOTABLE_GAIN:
        yield (
            f"By these timings, no other mode or split of the {devices:.0f} device(s) should be "
            "notably faster."
        )
        return
    training = devices - generating
    split = f", with {training:.0f} device(s) that train and {generating} that generate,"
    yield (
        f"By these timings, {MODE}={mode}{split if generating else ''} should be fastest: about "
        f"{gain:.1f} times as fast as this run."
    )
