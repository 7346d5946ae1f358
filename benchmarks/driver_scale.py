"""The driver's seconds for a large second step, on the real loop and reward pool, with stand-ins for workers.

What goes to a stand-in is pickled, as Ray would. The stand-ins' own time is taken off.
"""

import argparse
import json
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.sides import tandem_overrides
from config.load import load_config
from config.schema import ACTOR, ROLLOUT
from rollout.batch import Batch, Finish, objects
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from trainer.algorithms.choice import roles_of
from trainer.cluster.generation_client import GenerationClient
from trainer.cluster.start import Workers
from trainer.cluster.stop_signals import StopSignals
from trainer.cluster.training_client import TrainingClient
from trainer.memory.budgets import Budgets
from trainer.run.launch import launch
from workers.models.info import ModelInfo
from workers.optim.learner import MiniBatch, Schedule, UpdateReport

SEVEN_BILLION = ModelInfo("flash_attn", None, token_flops=13e9, head_flops=1e9, key_flops=4e5, device_flops=7e14)
SAMPLES = 8


class StandIns:
    def __init__(self, count: int) -> None:
        self.world_size = count
        self.seconds = 0.0
        self._random = np.random.default_rng(0)

    def __getattr__(self, method: str) -> Callable[..., list[Any]]:
        """For the calls that carry no rows."""
        return lambda *_: [({}, [])] * self.world_size

    def generate(self, *arguments: list[Any]) -> list[Batch]:
        self.seconds = 0.0  # A new step.
        return self._on_each_rank(self._generate, arguments)

    def update_actor(self, *arguments: list[Any]) -> list[UpdateReport]:
        return self._on_each_rank(self._update, arguments)

    def _on_each_rank(self, work: Callable[..., Any], arguments: tuple[list[Any], ...]) -> list[Any]:
        answers = []
        for own in zip(*arguments, strict=True):
            pickle.dumps(own, protocol=5)
            start = time.perf_counter()
            # Ray hands arrays back as views of its shared memory, without a copy.
            buffers: list[pickle.PickleBuffer] = []
            answer = pickle.dumps(work(*own), protocol=5, buffer_callback=buffers.append)
            self.seconds += time.perf_counter() - start
            answers.append(pickle.loads(answer, buffers=buffers))
        return answers

    def _generate(self, episodes: list[Episode], sampling: Sampling, *_: Any) -> Batch:
        tokens = len(episodes) * sampling.max_tokens
        return Batch(
            prompts={episode.prompt.group_id: episode.prompt for episode in episodes},
            ids=np.array([episode.id for episode in episodes]),
            lengths=np.full(len(episodes), sampling.max_tokens),
            finish=np.full(len(episodes), Finish.LENGTH, dtype=np.int8),
            token_ids=np.ones(tokens, dtype=np.int32),
            mask=np.ones(tokens, dtype=bool),
            texts=objects([f"{episode.id:8d}" * (sampling.max_tokens // 2) for episode in episodes]),
            sampler_log_probs=-self._random.random(tokens, dtype=np.float32),
            weight_versions=np.zeros(tokens, dtype=np.int32),
        )

    def _update(self, mini_batches: list[MiniBatch], schedule: Schedule) -> UpdateReport:
        def measured(rows: Batch) -> Batch:
            old, entropy = self._random.random((2, len(rows.mask)), dtype=np.float32)
            return rows.only().with_columns(old_log_probs=-old, entropy=entropy)

        computed = [measured(rows) for part in mini_batches for rows in part.micro_batches]
        return UpdateReport({}, {}, 1, [1.0] * len(schedule.order), computed)


def driver_seconds(sequences: int, tokens: int, workers: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name:
        folder, prompts = Path(name), sequences // SAMPLES
        rows = [{"prompt": f"Question {number}. " * 20, "data_source": "hash"} for number in range(prompts)]
        (folder / "train.json").write_text(json.dumps(rows))
        sizes = [f"data.train_batch_size={prompts}", f"data.max_response_length={tokens}", f"{ROLLOUT}.n={SAMPLES}"]
        options = [f"data.train_files={folder}/train.json", f"{ACTOR}.ppo_max_token_len_per_gpu=32768"]
        options += ["trainer.total_training_steps=2", "trainer.logger=[]", f"{ROLLOUT}.name=hf"]
        options += ["actor_rollout_ref.model.override_config.max_position_embeddings=1000000"]
        config = load_config([*tandem_overrides("dense", folder), *sizes, *options])
        group: Any = StandIns(workers)
        training = TrainingClient(group, StopSignals(), roles_of(config), {"actor": SEVEN_BILLION}, Budgets.of(config))
        generation = GenerationClient(group, training.stop, EngineSettings.of(config, "hf"))
        started = nullcontext(Workers(config, group, training, generation))
        with mock.patch("trainer.run.job.start_workers", return_value=started):
            launch(config)
        metrics = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])["data"]
    return {"step": metrics["timing_s/step"] - group.seconds, "reward": metrics["timing_s/reward"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=8192)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 4096, 8192])
    parser.add_argument("--workers", type=int, default=64)
    options = parser.parse_args()
    for tokens in options.tokens:
        seconds = driver_seconds(options.sequences, tokens, options.workers)
        print(
            f"{options.sequences} x {tokens} tokens: {seconds['step']:.1f} s, {seconds['reward']:.1f} s of it scoring"
        )


if __name__ == "__main__":
    main()
