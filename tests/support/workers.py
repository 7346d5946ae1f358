"""The real worker, with ways to look inside it and to use its process for many models."""

import os
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch

from rollout.engines.vllm.arguments import vllm_environment
from single_controller.base import Dispatch, register
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from tests.support.launches import MODEL, ROLLOUT, config_with
from trainer.cluster.start import start_workers
from trainer.cluster.workers import Workers
from workers.colocated import ColocatedWorker
from workers.runtime.device import Device


class OpenWorker(ColocatedWorker):
    engines = []

    def build_engine(self, name):
        if self.engines:
            from vllm.distributed import destroy_model_parallel

            destroy_model_parallel()
        engine = super().build_engine(name)
        if name == "vllm":  # Once collected, it would destroy the process groups.
            self.engines.append(engine)
        return engine

    @register(Dispatch.ONE_TO_ALL)
    def start_over(self, config, with_critic):
        self.__init__(config)
        self.device = Device.of_this_rank("cpu", config.trainer.precision)
        self.start_engine(None if config.supervised else config.rollout.name)
        facts = self.load_models(with_critic)
        self.recorded = {role: [] for role in self.learners}
        for role, learner in self.learners.items():
            learner.optimizer.step = self._recording(role, learner.optimizer.step)
        return facts

    def _recording(self, role, step):
        def record_and_step(rate):
            named = [(n, p) for n, p in self.models[role].module.network.named_parameters() if p.requires_grad]
            self.recorded[role].append(
                {n: (torch.zeros_like(p) if p.grad is None else p.grad).full_tensor().clone() for n, p in named}
            )
            return step(rate)

        return record_and_step

    @register(Dispatch.ONE_TO_ALL)
    def gradients(self, role):
        """Before clipping, for each optimizer step so far."""
        return self.recorded[role]

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function):
        return function(self)


def config_for(folder, *overrides, critic=None):
    basics = [f"{MODEL}.path={folder}", f"{ROLLOUT}.name=hf", "trainer.device=cpu", "trainer.precision=fp32"]
    lengths = ["data.max_prompt_length=64", "data.max_response_length=32"]
    return config_with(*basics, *lengths, f"critic.model.path={critic or folder}", *overrides)


@contextmanager
def local_workers(folder, *overrides, worker_class=ColocatedWorker):
    """One worker in this process, started as a launch would start it."""
    with tempfile.TemporaryDirectory() as run:
        options = ["trainer.launcher=local", "algorithm.adv_estimator=grpo", f"trainer.default_local_dir={run}"]
        with start_workers(config_for(folder, *options, *overrides), False, Path(run), worker_class) as workers:
            yield workers


@contextmanager
def open_workers(count, first_on_path=None):
    """Gives a function that loads a model into one long-lived group."""

    def prepare():
        if first_on_path:  # vLLM inspects a model in a subprocess.
            sys.path.insert(0, str(first_on_path))
            os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)

    worker, pool = RayClassWithInitArgs(OpenWorker, config_with("trainer.device=cpu")), RayResourcePool([count], False)
    with RayWorkerGroup(pool, worker, worker_env=vllm_environment("cpu"), prepare=prepare) as group:
        group.connect()

        def load(folder, *overrides, critic=None, supervised=False):
            config = config_for(folder, *overrides, critic=critic).with_values({"supervised": supervised})
            return Workers(config, group, group.start_over(config, critic is not None)[0])

        yield load
