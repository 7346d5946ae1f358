"""After a large update, vLLM samples as it does when it loads the export with its own loader."""

import os
import sys

import numpy as np
import pytest

from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from scripts.install_torchvision import FOLDER
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import RecordingWorker, local_workers
from tests.workers.test_weight_sync import large_update

pytestmark = needs_vllm
IN_CI = ("gpt_oss",)
EPISODES = [Episode(Prompt(group, np.arange(10 + group, 50 + 2 * group)), n) for group in range(4) for n in range(4)]
# The context is longer than the one from which Phi-4-mini's rotary factors change.
OPTIONS = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.free_cache_engine=false", "trainer.precision=bf16"]
OPTIONS += ["data.max_prompt_length=128"]


@pytest.fixture
def torchvision(monkeypatch, family):
    """Make torchvision available where vLLM's code for the family imports it, also to vLLM's subprocesses."""
    if family.startswith(("qwen3_vl", "qwen3_5")):
        if not FOLDER.exists():
            pytest.skip("`make test-slow` installs torchvision")
        monkeypatch.syspath_prepend(FOLDER)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def sample(workers):
    batch = workers.training.add_old_log_probs(workers.generation.generate(EPISODES, Sampling(12), "test"))
    return batch, float(abs(batch.old_log_probs - batch.sampler_log_probs).mean())


def keep_the_loaded_weights(worker):
    worker.generation.engine.version = worker.training.learners["actor"].version


def test_vllm(zoo, family, torchvision, tmp_path, record_property):
    with local_workers(zoo(family), *OPTIONS, has_images=False) as workers:
        batch, _ = sample(workers)
        large_update(workers, batch)
        moved = abs(workers.training.add_old_log_probs(batch).old_log_probs - batch.old_log_probs).mean()
        _, synced = sample(workers)
        assert workers.training.export_actor(tmp_path / "export")
    own_loader = f"{ROLLOUT}.engine_kwargs.vllm.load_format=auto"
    with local_workers(
        tmp_path / "export", *OPTIONS, own_loader, worker_class=RecordingWorker, has_images=False
    ) as own:
        own.group.run(keep_the_loaded_weights)
        _, loaded = sample(own)
    record_property("figure", [synced, loaded])
    print("GAPS", family, moved, synced, loaded)
    assert synced < 1.5 * loaded + 1e-3 and loaded < moved / 10
