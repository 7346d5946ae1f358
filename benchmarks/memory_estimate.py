"""The planner's estimate of an update, against torch's memory tracker on Tandem's own update.

Nothing is computed: tensors and the process group are fake. The attention kernel and the head's chunks are a GPU's.
"""

import argparse
import functools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import ACTOR, MODEL, ULYSSES, Config
from rollout.batch import Batch
from trainer.algorithms.choice import roles_of
from trainer.memory.estimate import Hardware, ModelMemory
from trainer.memory.shape import shapes_of
from workers.attention.kernels import varlen_kernel
from workers.losses.aggregation import MiniBatchTotals
from workers.losses.objectives import actor_objective
from workers.models import head, loading, sharded_model
from workers.optim.learner import Learner, UpdateReport
from workers.optim.optimizer import Optimizer
from workers.runtime.device import GIB, Device

PROMPT = 256


class Case(NamedTuple):
    model: str
    ranks: int
    tokens: int
    checkpointing: bool
    overrides: tuple[str, ...] = ()
    gib: int = 80


CASES = [
    Case("1.5B", 1, 8192, False),
    Case("1.5B", 1, 16384, True),
    Case("1.5B", 1, 4096, True, (f"{ACTOR}.fsdp_config.model_dtype=bf16",), 24),
    Case("7B", 8, 8192, False),
    Case("7B", 8, 16384, True),
    Case("7B", 8, 8192, False, (f"{ACTOR}.{ULYSSES}=4",)),
    Case("7B", 1, 4096, True, (f"{MODEL}.lora_rank=32",), 24),
    Case("30B-A3B", 64, 4096, False),
    Case("30B-A3B", 64, 16384, True),
]


def compare(case: Case) -> tuple[float, float]:
    """Estimated and tracked, in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[case.model].save_pretrained(folder)
        line = [
            f"{MODEL}.path={folder}",
            f"{MODEL}.enable_gradient_checkpointing={case.checkpointing}",
            *case.overrides,
        ]
        line += [
            f"{ACTOR}.ppo_max_token_len_per_gpu={case.tokens}",
            "data.train_files=none",
            "algorithm.adv_estimator=grpo",
        ]
        config, hardware = load_config(line), Hardware(case.ranks, case.gib * GIB)
        estimate = ModelMemory("actor", shapes_of(roles_of(config))["actor"], config, hardware).update()
        return sum(estimate.values()), _tracked(config, hardware, case.tokens)


def _without_weights(network: Any, folder: Path) -> Iterator[torch.nn.Module]:
    yield from (part for part in list(network.modules()) if type(part).__name__ in network._no_split_modules)
    yield network


def _tracked(config: Config, hardware: Hardware, tokens: int) -> float:
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=hardware.devices)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch.dict(head.SIZES, cpu=head.SIZES["cuda"]))
        stack.enter_context(mock.patch("workers.roles.model_folder", lambda path, *_, **__: Path(path)))
        stack.enter_context(mock.patch.object(loading, "_fill", _without_weights))
        # The probes read values, which fake tensors lack.
        stack.enter_context(mock.patch.object(sharded_model.ShardedModel, "non_finite_weight", return_value=None))
        probes = {"check_head": mock.Mock(), "uses_every_layer": mock.Mock(return_value=True)}
        stack.enter_context(
            mock.patch.multiple(
                sharded_model, enable_packing=lambda model, *_: model.use_kernel(varlen_kernel), **probes
            )
        )
        device = Device(torch.device("cpu"), torch.bfloat16, hardware.memory)
        with mock.patch(
            "workers.models.adapter.Adapter._fill",
            lambda _, __, layer: [side.float().requires_grad_() for side in (layer.lora_A, layer.lora_B)],
        ):
            model = sharded_model.ShardedModel(roles_of(config)["actor"], device)
        length = (tokens * model.sequence_ranks - PROMPT) // 8
        batch = Batch.of_rows([([1] * PROMPT, [2] * length)] * 8)
        batch = batch.with_columns(advantages=np.ones(len(batch.mask), np.float32))
        stack.enter_context(mock.patch.object(model, "pack", mock.Mock(return_value=model.pack(batch))))
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model.module.to_empty(device="cpu")
        optimizer = Optimizer(model.module, config.actor.optim, 1)
        learner = Learner(
            model, optimizer, functools.partial(actor_objective, config=config.actor, correction=config.correction)
        )

        def step(micro_batches: int, after_each: Any) -> None:
            for part in model.accumulating([batch] * micro_batches):
                learner._backward(part, MiniBatchTotals(1, 1), UpdateReport())
                after_each()
            optimizer.clip()
            optimizer.adamw.step()
            optimizer.adamw.zero_grad()

        step(1, bool)  # The tracker miscounts an optimizer that has not stepped.
        tracker = FSDPMemTracker(model.module, optimizer.adamw)
        with tracker:
            step(2, tracker.reset_mod_stats)
        return tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, nargs="*", default=range(len(CASES)), help="by number; all by default")
    for case in (CASES[number] for number in parser.parse_args().cases):
        estimated, tracked = compare(case)
        print(
            f"{case}: {estimated / GIB:.1f} GiB estimated, {tracked / GIB:.1f} tracked: {estimated / tracked - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
