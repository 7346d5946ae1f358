"""After a large update, vLLM samples as it does when it loads the export with its own loader."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from rollout.models.specs import MODEL_SPECS
from scripts.install_torchvision import FOLDER
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import RecordingWorker, local_workers
from tests.workers.test_weight_sync import large_update
from tests.zoo.families import FAMILIES

pytestmark = needs_vllm
IN_CI = ("gpt_oss",)
WITHOUT_TORCHVISION = ("gemma3", "gemma4", "mistral3")
EPISODES = [
    Episode(Prompt(group, np.arange(10 + group, 50 + 2 * group)), n)
    for group in range(4)
    for n in range(4)
]
# The context is longer than the one from which Phi-4-mini's rotary factors change.
OPTIONS = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.free_cache_engine=false", "trainer.precision=bf16"]
OPTIONS += ["data.max_prompt_length=128"]


def provide_torchvision(monkeypatch):
    """Make it available to vLLM's classes for multimodal models, also in vLLM's subprocesses."""
    if not FOLDER.exists():
        pytest.skip("`make test-slow` installs torchvision")
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))


def sample(workers):
    batch = workers.with_old_log_probs(workers.generator.sample(EPISODES, Sampling(12), "test"))
    return batch, float(abs(batch.old_log_probs - batch.sampler_log_probs).mean())


def keep_the_loaded_weights(worker):
    worker.generation.engine.version = worker.training.learners["actor"].version


def gaps(source, export):
    with local_workers(source, *OPTIONS, has_images=False) as workers:
        batch, _ = sample(workers)
        large_update(workers, batch)
        moved = float(
            abs(workers.with_old_log_probs(batch).old_log_probs - batch.old_log_probs).mean()
        )
        assert workers.models.actor.export(export)
        return moved, sample(workers)[1]


def gap_of_its_own_loader(export):
    as_served = {
        name: replace(spec, vllm_has_text_class=False) for name, spec in MODEL_SPECS.items()
    }
    options = [*OPTIONS, f"{ROLLOUT}.engine_kwargs.vllm.load_format=auto"]
    with (
        mock.patch.dict(MODEL_SPECS, as_served),
        local_workers(export, *options, worker_class=RecordingWorker, has_images=False) as workers,
    ):
        workers.group.run(keep_the_loaded_weights)
        return sample(workers)[1]


def both(source, export):
    return *gaps(source, export), gap_of_its_own_loader(export)


def in_a_new_process(function, *arguments):
    """transformers finds out only once whether torchvision is there."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=() if name in IN_CI else pytest.mark.slow) for name in FAMILIES],
)
def test_vllm(zoo, family, monkeypatch, tmp_path, record_property):
    export = tmp_path / "export"
    if family in WITHOUT_TORCHVISION:
        moved, synced = gaps(zoo(family), export)
        provide_torchvision(monkeypatch)
        loaded = in_a_new_process(gap_of_its_own_loader, export)
    elif FAMILIES[family].processor:
        provide_torchvision(monkeypatch)
        moved, synced, loaded = in_a_new_process(both, zoo(family), export)
    else:
        moved, synced, loaded = both(zoo(family), export)
    record_property("figure", f"{synced:.4f} / {loaded:.4f}")
    assert synced < 1.5 * loaded + 1e-3 and loaded < moved / 10
