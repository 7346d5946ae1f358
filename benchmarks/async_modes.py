"""The three modes' speed on an agent, or what the demo learns in each.

They run in turn, as real commands on the same cores.
"""

import argparse
import json
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks import workloads
from benchmarks.machine_limit import DEVICE
from benchmarks.sides import run_command, tandem_overrides
from config.schema import MODE, MODEL, ROLLOUT
from rollout.models.files import model_folder
from trainer.data.examples import verl_row
from trainer.data.generated import arithmetic
from trainer.monitoring.history import History
from trainer.monitoring.mode_advice import step_seconds

AGENT = Path(__file__).with_name("long_tail_agent.py")
LAYOUTS = {
    "sync": ("sync", 0),
    "colocate_async": ("colocate_async", 0),
    "separate_async": ("separate_async", 1),
}
SAMPLES = 4
# Every 12th token of the vocabulary ends a turn, so turns are short and uneven.
STOP_IDS = [2, *range(12, 49152, 12)]


def stopping_often(folder: Path) -> Path:
    """Return the model with more end-of-sequence ids."""
    (copy := folder / "model").mkdir()
    for file in model_folder(workloads.MODEL, f"{MODEL}.path").iterdir():
        if file.name != "generation_config.json":
            (copy / file.name).symlink_to(file)
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return copy


def agent_tokens_per_hour(mode: str, seed: int, steps: int) -> float:
    """Return the trained response tokens an hour, including filling and emptying the buffer."""
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), steps * workloads.PROMPTS_PER_STEP
        rows = [
            verl_row("hash", f"Tell me about the number {n}.", "0", index=n) for n in range(count)
        ]
        line = [
            *tandem_overrides("dense", folder),
            f"{MODEL}.path={stopping_often(folder)}",
            f"{MODE}={mode}",
        ]
        line += [
            f"{ROLLOUT}={{n:{SAMPLES},agent:{{path:'{AGENT}'}}}}",
            "data.max_response_length=1024",
        ]
        line += [
            f"{ROLLOUT}.multi_turn={{function_tool_path:'{AGENT}',format:hermes,tool_timeout_s:600}}"
        ]
        line += [
            "data.max_prompt_length=64",
            f"trainer={{seed:{seed},total_training_steps:{steps}}}",
        ]
        run = run_command(["trainer.main_ppo", *line], folder, {"train": rows}, {})
        history = History.of(folder)
    tokens = (
        sum(step["response_length/mean"] for step in run.steps)
        * workloads.PROMPTS_PER_STEP
        * SAMPLES
    )
    seconds = history.total("timing_s/step")
    idle = [
        statistics.fmean(history.metrics[f"perf/idle_share/{side}"].values())
        for side in ("trainer", "generation")
    ]
    print(
        f"{mode}, seed {seed}: {tokens:,.0f} tokens in {seconds:.0f} s. Idle: {idle[0]:.0%} and "
        f"{idle[1]:.0%}."
    )
    if times := step_seconds(history.settings, history.metrics):
        own_s = times[LAYOUTS[mode]]
        gains = (
            f"{name} {own_s / times[key]:.2f}" for name, key in LAYOUTS.items() if key in times
        )
        print(
            f"  From this run, the summary's advice estimates these gains: {', '.join(gains)}.",
            flush=True,
        )
    return 3600 * tokens / seconds


def demo_accuracy(mode: str, seed: int, steps: int) -> float:
    """Return the held-out accuracy at the end.

    Four batches are kept in flight, so most are four steps old.
    """
    with tempfile.TemporaryDirectory() as name:
        line = [
            "--config-name=demo",
            f"data={{train_files:'{name}/train.parquet',val_files:'{name}/test.parquet'}}",
        ]
        line += [
            f"trainer={{device:{DEVICE},seed:{seed},total_training_steps:{steps},default_local_dir:'{name}'}}"
        ]
        line += [
            f"data.seed={seed}",
            "trainer={val_before_train:false,test_freq:999,save_freq:0}",
            f"{MODE}={mode}",
        ]
        if mode != "sync":
            line += [
                f"trainer.v1.{mode}.num_warmup_batches=4",
                "trainer.v1.sampler.max_off_policy_threshold=5",
            ]
        run = run_command(["trainer.main_ppo", *line], Path(name), arithmetic(), {})
    staleness = [
        step.get("training/off_policy/trajectory_staleness_worst/mean", 0) for step in run.steps
    ]
    accuracy = run.steps[-1][workloads.ACCURACY]
    print(
        f"{mode}, seed {seed}: {accuracy:.1%}, at a mean staleness of "
        f"{statistics.fmean(staleness):.1f}.",
        flush=True,
    )
    return accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["agent", "demo"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--steps", type=int, help="by default 8 for the agent, and the demo's own 30"
    )
    parser.add_argument("--modes", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    measure, steps = (agent_tokens_per_hour, 8) if options.what == "agent" else (demo_accuracy, 30)
    results = defaultdict(list)
    for seed in options.seeds:
        for mode in options.modes:
            results[mode].append(measure(mode, seed, options.steps or steps))
    for mode, values in results.items():
        median, first = statistics.median(values), statistics.median(results[options.modes[0]])
        print(
            f"{mode}: a median of {median:.4g}, which is {median / first:.2f} times that of "
            f"{options.modes[0]}."
        )


if __name__ == "__main__":
    main()
