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
AGENT_STEPS = 8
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


def agent_tokens_per_hour(mode: str, seed: int) -> float:
    """Return the trained response tokens an hour, including filling and emptying the buffer."""
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), AGENT_STEPS * workloads.PROMPTS_PER_STEP
        rows = [
            verl_row("hash", f"Tell me about the number {n}.", "0", index=n) for n in range(count)
        ]
        line = [
            *tandem_overrides("dense", folder),
            f"{MODEL}.path={stopping_often(folder)}",
            f"{MODE}={mode}",
            f"{ROLLOUT}={{n:{SAMPLES},agent:{{path:'{AGENT}'}}}}",
            "data.max_response_length=1024",
            f"{ROLLOUT}.multi_turn={{function_tool_path:'{AGENT}',format:hermes,tool_timeout_s:600}}",
            "data.max_prompt_length=64",
            f"trainer={{seed:{seed},total_training_steps:{AGENT_STEPS}}}",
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


def demo_accuracy(mode: str, seed: int) -> float:
    """Return the held-out accuracy after 20 steps.

    Four batches are kept in flight, so most are four steps old.
    """
    with tempfile.TemporaryDirectory() as name:
        line = [
            "--config-name=demo",
            f"data={{train_files:'{name}/train.parquet',val_files:'{name}/test.parquet'}}",
            f"trainer={{device:{DEVICE},seed:{seed},total_training_steps:20,default_local_dir:'{name}'}}",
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
    measure = agent_tokens_per_hour if parser.parse_args().what == "agent" else demo_accuracy
    results = defaultdict(list)
    for seed in (1, 2, 3):
        for mode in LAYOUTS:
            results[mode].append(measure(mode, seed))
    for mode, values in results.items():
        median, first = statistics.median(values), statistics.median(results["sync"])
        print(
            f"{mode}: a median of {median:.4g}, which is {median / first:.2f} times that of sync."
        )


if __name__ == "__main__":
    main()
