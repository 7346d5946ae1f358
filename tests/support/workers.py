"""The real worker, with ways to look inside it and to use its process for many models."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from benchmarks.driver import Driver, started
from rollout.engines.settings import EngineSettings
from rollout.engines.vllm.arguments import vllm_environment
from single_controller.base import Dispatch, register
from tests.support.launches import MODEL, ROLLOUT, config_with
from trainer.algorithms.registry import roles_of
from trainer.cluster.generator import Generator
from trainer.cluster.models import Models
from trainer.cluster.start import Workers
from trainer.cluster.stop_signals import StopSignals
from trainer.memory.budgets import MicroBatchLimits
from workers.colocated import ColocatedWorker
from workers.runtime.device import MATRIX_SIZES, Device


class RecordingWorker(ColocatedWorker):
    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, roles):
        models = super().load_models(roles)
        self.recorded = {role: [] for role in self.training.learners}
        for role, learner in self.training.learners.items():
            learner.optimizer.step = self._recording(role, learner.optimizer.step)
        return models

    def _recording(self, role, step):
        def record_and_step(lr):
            network = self.training.models[role].module.network
            named = [(n, p) for n, p in network.named_parameters() if p.requires_grad]
            self.recorded[role].append(
                {
                    n: (torch.zeros_like(p) if p.grad is None else p.grad).full_tensor().clone()
                    for n, p in named
                }
            )
            return step(lr)

        return record_and_step

    @register(Dispatch.ONE_TO_ALL)
    def gradients(self, role):
        """Return the gradient of each optimizer step so far, before clipping."""
        return self.recorded[role]

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function):
        return function(self)


class OpenWorker(RecordingWorker):
    engines = []

    @register(Dispatch.ONE_TO_ALL)
    def start_over(self, precision, engine, roles):
        self.__init__()
        MATRIX_SIZES["cpu"] = 128  # Each new device times a matrix product.
        self.device, self.generation = Device.of_this_rank("cpu", precision), None
        vars(self).pop("offload", None)
        if engine:
            self._restart_engine(engine)
        return self.load_models(roles)

    def _restart_engine(self, settings):
        if self.engines:
            from vllm.distributed import destroy_model_parallel

            destroy_model_parallel()
        self.start_engine(settings)
        if settings.name == "vllm":  # Once collected, it would destroy the process groups.
            self.engines.append(self.generation.engine)


def config_for(folder, *overrides, critic=None):
    basics = [
        f"{MODEL}.path={folder}",
        f"{ROLLOUT}.name=hf",
        "trainer.device=cpu",
        "trainer.precision=fp32",
    ]
    lengths = ["data.max_prompt_length=64", "data.max_response_length=32"]
    algorithm = [f"critic.model.path={critic}"] if critic else ["algorithm.adv_estimator=grpo"]
    return config_with(*basics, *lengths, *algorithm, *overrides)


@contextmanager
def local_workers(folder, *overrides, worker_class=ColocatedWorker, has_images=True):
    """Start one worker in this process, as a launch would."""
    with tempfile.TemporaryDirectory() as run:
        config = config_for(
            folder, "trainer.launcher=local", f"trainer.default_local_dir={run}", *overrides
        )
        with started(
            config.with_values({"has_images": has_images}), Path(run), worker_class
        ) as workers:
            yield workers


@contextmanager
def open_workers(count, first_on_path=None):
    """Give a function that loads a model into one long-lived group."""
    # The tests for one GPU use this file where Ray is not installed.
    from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup

    def prepare():
        if first_on_path:  # vLLM inspects a model in a subprocess.
            sys.path.insert(0, str(first_on_path))
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

    worker, pool = RayClassWithInitArgs(OpenWorker), RayResourcePool([count], False)
    with RayWorkerGroup(pool, worker, worker_env=vllm_environment("cpu"), prepare=prepare) as group:
        group.connect("cpu", "auto", 1800)

        def load(
            folder, *overrides, critic=None, supervised=False, has_images=True, declare=roles_of
        ):
            config = config_for(folder, *overrides, critic=critic)
            config = config.with_values({"supervised": supervised, "has_images": has_images})
            roles, stop = declare(config), StopSignals()
            engine = EngineSettings.of(config, config.rollout.name) if config.needs_engine else None
            models = group.start_over(config.trainer.precision, engine, roles)[0]
            training = Models(group, stop, roles, models, MicroBatchLimits.of(config, roles))
            return Driver(
                Workers(config, group, training, engine and Generator(group, stop, engine))
            )

        yield load
