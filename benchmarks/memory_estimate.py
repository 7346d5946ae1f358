"""The planner's estimate of an update, against torch's memory tracker on Tandem's own update.

Nothing is computed: tensors and the process group are fake. The attention kernel and the head's
chunks are a GPU's. It also counts the bytes that a rank hands to the collectives for others, if
tokens choose their experts at random.
"""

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
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.shapes import SHAPES
from config.load import load_config
from config.schema import ACTOR, MODEL, ULYSSES, Config
from rollout.batch import Batch
from trainer.algorithms.registry import roles_of
from trainer.memory.estimate import Hardware, ModelMemory
from trainer.memory.shape import Shape, shapes_of
from workers.attention.flash import varlen_kernel
from workers.experts import parallel
from workers.losses.aggregation import Totals
from workers.losses.objectives import actor_loss
from workers.models import head, loading, sharded_model
from workers.models.nf4 import Nf4Linear
from workers.models.quantizer import quantizable_layers
from workers.optim.learner import BackwardOrder, Learner
from workers.optim.optimizer import Optimizer
from workers.runtime.device import GIB, Device

PROMPT = 256
EIGHT_EXPERT_RANKS = f"{ACTOR}.fsdp_config.expert_parallel_size=8"
ADAPTED_EXPERTS = f"{MODEL}.target_parameters=[gate_up_proj,down_proj]"
QLORA = (f"{MODEL}.lora_rank=32", f"{MODEL}.load_in_4bit=true")
MICRO_BATCHES = 2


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
    Case("30B-A3B", 8, 8192, True),
    Case("30B-A3B", 8, 8192, True, (EIGHT_EXPERT_RANKS,)),
    Case("30B-A3B", 8, 8192, False, (EIGHT_EXPERT_RANKS,)),
    Case("30B-A3B", 32, 4096, False, (EIGHT_EXPERT_RANKS,)),
    Case("30B-A3B", 32, 16384, True, (EIGHT_EXPERT_RANKS,)),
    Case("gpt-oss-120b", 64, 8192, True, (EIGHT_EXPERT_RANKS,)),
    Case("30B-A3B", 8, 8192, True, (EIGHT_EXPERT_RANKS, f"{MODEL}.lora_rank=32", ADAPTED_EXPERTS)),
    Case("7B", 1, 4096, True, QLORA, 16),
]


class Bytes(NamedTuple):
    """A rank's peak memory, and what it sends for a micro-batch."""

    memory: float
    sent: float


def compare(case: Case) -> tuple[Bytes, Bytes]:
    """Return the estimate, and what was tracked."""
    with tempfile.TemporaryDirectory() as folder:
        SHAPES[case.model].save_pretrained(folder)
        line = [
            f"{MODEL}.path={folder}",
            f"{MODEL}.enable_gradient_checkpointing={case.checkpointing}",
            *case.overrides,
            f"{ACTOR}.ppo_max_token_len_per_gpu={case.tokens}",
            "data.train_files=none",
            "algorithm.adv_estimator=grpo",
        ]
        config, hardware = load_config(line), Hardware(case.ranks, case.gib * GIB)
        shape = shapes_of(roles_of(config))["actor"]
        estimate = ModelMemory(roles_of(config)["actor"], shape, config, hardware)
        tracked = _tracked(config, hardware, shape, case.tokens)
        return Bytes(sum(estimate.update().values()), estimate.sent_bytes()), tracked


class _SentBytes(TorchDispatchMode):
    """A counter of the bytes that this rank's collectives send to other ranks."""

    total = 0.0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.ops.c10d._allgather_base_.default:
            self.total += args[0].nbytes - args[1].nbytes
        elif function is torch.ops.c10d._reduce_scatter_base_.default:
            self.total += args[1].nbytes - args[0].nbytes
        elif function is torch.ops.c10d.alltoall_base_.default:
            self.total += args[1].nbytes * (1 - 1 / dist.ProcessGroup.unbox(args[2]).size())
        return function(*args, **kwargs or {})


def _random_traffic(
    shape: Shape, choices_by_rank: torch.Tensor, group: Any
) -> tuple[list[int], list[int], int]:
    """Give an exchange the sizes of a random router, since fake tensors have none."""
    ranks, tokens = choices_by_rank.shape
    chosen = (
        np.random.default_rng(0)
        .random((tokens, shape.experts))
        .argsort()[:, : shape.active_experts]
    )
    sent = [
        int((chosen // (shape.experts // ranks) == rank).any(axis=1).sum()) for rank in range(ranks)
    ]
    return sent, sent, chosen.size


def _without_weights(
    network: Any, folder: Path, adapter: Any, quantizer: Any
) -> Iterator[torch.nn.Module]:
    for layer in quantizable_layers(network).values() if quantizer else ():
        Nf4Linear.convert(layer, network.dtype, torch.device("meta"))
    for part in [*loading.blocks_of(network), network]:
        yield adapter.attach(part) if adapter else part


def _tracked(config: Config, hardware: Hardware, shape: Shape, tokens: int) -> Bytes:
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=hardware.devices)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch.dict(head.SIZES, cpu=head.SIZES["cuda"]))
        stack.enter_context(
            mock.patch("workers.roles.model_folder", lambda path, *_, **__: Path(path))
        )
        stack.enter_context(mock.patch.object(loading, "loaded_parts", _without_weights))
        stack.enter_context(
            mock.patch.object(
                parallel, "agree_on_traffic", functools.partial(_random_traffic, shape)
            )
        )
        # The probes read values, which fake tensors lack.
        stack.enter_context(
            mock.patch.object(sharded_model.ShardedModel, "non_finite_weight", return_value=None)
        )
        stack.enter_context(
            mock.patch.multiple(
                sharded_model,
                check_head=mock.Mock(),
                uses_every_layer=mock.Mock(return_value=True),
                enable_packing=lambda model, *_: model.use_kernel(varlen_kernel),
                use_eager_layers=mock.Mock(),  # A GPU does not have them.
            )
        )
        device = Device(torch.device("cpu"), torch.bfloat16, hardware.memory)
        with mock.patch(
            "workers.models.adapter.Adapter._fill",
            lambda _, __, layer: [
                side.float().requires_grad_() for side in (layer.lora_A, layer.lora_B)
            ],
        ):
            model = sharded_model.ShardedModel(roles_of(config)["actor"], device)
        length = (tokens * model.sequence_ranks - PROMPT) // 8
        batch = Batch.of_rows([([1] * PROMPT, [token] * length) for token in range(8)])
        batch = batch.with_columns(advantages=np.ones(len(batch.mask), np.float32))
        stack.enter_context(
            mock.patch.object(model, "pack", mock.Mock(return_value=model.pack(batch)))
        )
        stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
        model.module.to_empty(device="cpu")
        optimizer = Optimizer(model.module, config.actor.optim, 1)
        learner = Learner(model, optimizer)
        loss = functools.partial(actor_loss, config=config.actor, correction=config.correction)

        def step(micro_batches: int, after_each: Any) -> None:
            for part in model.accumulating([batch] * micro_batches):
                learner._backward(part, BackwardOrder(loss, Totals(1, 1), {}, 0))
                after_each()
            optimizer.clip()
            optimizer.adamw.step()
            optimizer.adamw.zero_grad()

        step(1, bool)  # The tracker miscounts an optimizer that has not stepped.
        tracker = FSDPMemTracker(model.module, optimizer.adamw)
        with _SentBytes() as sent, tracker:
            step(MICRO_BATCHES, tracker.reset_mod_stats)
        return Bytes(
            tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"],
            sent.total / MICRO_BATCHES,
        )


def main() -> None:
    for case in CASES:
        estimated, tracked = compare(case)
        print(
            f"{case}: {estimated.memory / GIB:.1f} GiB estimated, {tracked.memory / GIB:.1f} "
            f"tracked: {estimated.memory / tracked.memory - 1:+.1%}; sends "
            f"{estimated.sent / GIB:.1f} GiB estimated, {tracked.sent / GIB:.1f} counted",
            flush=True,
        )


if __name__ == "__main__":
    main()
