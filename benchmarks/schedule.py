"""A simulation: the real scheduler over timed stand-ins for 64 GPUs, against the ideal schedule.

In the ideal schedule, every engine decodes a full batch whenever it has its device, nothing is
prefilled twice, the update is balanced perfectly, and the driver takes no time.
"""

import argparse
import math
import time

import numpy as np

from benchmarks.stand_ins import Speeds, simulate
from config.schema import MODE, ROLLOUT
from rollout.batch import SAMPLE_BITS
from single_controller.base import Worker, register
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, connect
from trainer.monitoring.history import History
from trainer.monitoring.mode_advice import step_seconds

DEVICES, MOST_SEQUENCES, MEDIAN, LONGEST = 64, 64, 4096, 32768
SPEEDS = Speeds()
MODES = ["sync", "colocate_async", "separate_async"]
OPTIONS_OF_SYNC = {
    "partial": f"{ROLLOUT}.partial.enable=true",
    "dynamic_dispatch": f"{ROLLOUT}.dynamic_dispatch=true",
}
# The first steps fill the buffer, and the last ones empty it.
WARM_UP, COOL_DOWN = 2, 2


def length_of(episode_id: int) -> int:
    """Return a log-normal length.

    Two thirds of the variance lie between the prompts, and one third within a group.
    """
    between, within = (
        np.random.default_rng(key).normal()
        for key in ([0, episode_id >> SAMPLE_BITS], [1, episode_id])
    )
    return min(
        LONGEST,
        math.ceil(MEDIAN * math.exp(between * math.sqrt(2 / 3) + within * math.sqrt(1 / 3))),
    )


class Idle(Worker):
    @register()
    def nothing(self) -> None:
        pass


def ray_call_seconds(calls: int = 1000) -> float:
    """Return the driver's CPU time for one call through Ray, which calls to stand-ins save."""
    with (
        connect(),
        RayWorkerGroup(RayResourcePool([1], False), RayClassWithInitArgs(Idle)) as group,
    ):
        start = time.process_time()
        for _ in range(calls):
            call = group.start_call("nothing", {0: ()})
            group.wait_for_any([call], 10)
            call.get()
        return (time.process_time() - start) / calls


def report(history: History, generating: int, call_s: float) -> str:
    steps = range(1 + WARM_UP, history.last_step + 1 - COOL_DOWN)

    def mean(name: str) -> float:
        return float(np.mean([history.metrics[name][step] for step in steps]))

    episodes = history.settings["data.train_batch_size"] * history.settings[f"{ROLLOUT}.n"]
    token_s = SPEEDS.latency_s / MOST_SEQUENCES + SPEEDS.sequence_s
    generation_s = mean("driver/tokens") * token_s / (generating or DEVICES)
    training_s = (
        mean("response_length/mean") * episodes * SPEEDS.trained_token_s / (DEVICES - generating)
    )
    ideal_s = SPEEDS.transfer_s + (
        max(generation_s, training_s) if generating else generation_s + training_s
    )
    step_s, busy_s = mean("timing_s/step"), mean("driver/cpu_s") + mean("driver/calls") * call_s
    return (
        f"{step_s:.0f} s a step, {step_s / ideal_s - 1:.1%} over the ideal {ideal_s:.0f} s. The "
        f"driver is busy for {busy_s / step_s:.1%}, with {mean('driver/calls'):,.0f} calls."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 7, "prompts": 512, "samples": 16, "generating": 48}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--modes", nargs="+", choices=[*MODES, *OPTIONS_OF_SYNC], default=MODES)
    options = parser.parse_args()
    layouts = {mode: options.generating if mode == "separate_async" else 0 for mode in MODES}
    call_s = ray_call_seconds()
    print(f"A call through Ray costs the driver {1000 * call_s:.2f} ms.")
    line = [
        f"data={{train_batch_size:{options.prompts},max_response_length:{LONGEST}}}",
        f"{ROLLOUT}={{n:{options.samples},max_num_seqs:{MOST_SEQUENCES}}}",
        f"trainer.total_training_steps={options.steps}",
    ]
    for name in options.modes:
        generating = layouts.get(name, 0)
        pool = [f"{ROLLOUT}.n_gpus_per_node={generating}"] if generating else []
        history = simulate(
            [*line, OPTIONS_OF_SYNC.get(name, f"{MODE}={name}"), *pool], DEVICES, SPEEDS, length_of
        )
        print(f"{name}: {report(history, generating, call_s)}", flush=True)
        if name in MODES and (times := step_seconds(history.settings, history.metrics)):
            estimates = ", ".join(
                f"{layout[0]} {times[layout]:.0f} s" for layout in layouts.items()
            )
            print(f"  From this run, the summary's advice estimates: {estimates}.", flush=True)


if __name__ == "__main__":
    main()
