"""The gap between the engine's and trainer's bf16 log-probs, with and without routing replay."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.driver import started
from benchmarks.random_model import write_random_model
from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import ACTOR, MODEL, ROLLOUT
from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode

PROMPTS, SAMPLES, TOKENS = 8, 4, 64


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(SHAPES["tiny experts"], Path(folder, "model"), "cpu")
        line = [
            f"{MODEL}.path={model}",
            f"{ROLLOUT}.name=vllm",
            f"{ACTOR}.router_replay.mode=R3",
            "data.train_files=none",
            f"data.max_prompt_length={TOKENS}",
            f"data.max_response_length={TOKENS}",
            "trainer.launcher=local",
            "trainer.device=cpu",
            "trainer.precision=bf16",
        ]
        with started(load_config([*line, "algorithm.adv_estimator=grpo"]), Path(folder)) as workers:
            prompts = map(
                Prompt, range(PROMPTS), np.random.default_rng(0).integers(2, 256, (PROMPTS, TOKENS))
            )
            episodes = [Episode(prompt, sample) for prompt in prompts for sample in range(SAMPLES)]
            batch = workers.generator.sample(episodes, Sampling(TOKENS), "gap")
            for name, rows in (
                ("without replay", batch.with_columns(routed_experts=None)),
                ("with R3", batch),
            ):
                gaps = np.abs(
                    workers.with_old_log_probs(rows).old_log_probs - batch.sampler_log_probs
                )
                print(
                    f"{name}: the gap is {gaps.mean():.4f} on average, and at most {gaps.max():.3f}"
                )
            metrics = workers.update_actor(
                batch.with_columns(advantages=np.ones_like(batch.sampler_log_probs)), lr=0
            )
            print(
                f"The trainer would make {metrics['actor/router_replay/differing_ratio']:.1%} of "
                "the choices otherwise."
            )


if __name__ == "__main__":
    main()
