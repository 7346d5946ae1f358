"""Write and read what a policy's folder holds beyond the files of transformers or peft.

A whole model has a checkpoint's shards there, and an adapter one file of optimizer state.
"""

from pathlib import Path

import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor, distribute_tensor

from config.errors import UserError
from workers.checkpoint.shards import LOSS_SCALE, SHARDS, State, cause_of, restore, state_of
from workers.models.loading import block_number, file_weights
from workers.models.weight_files import WeightFiles
from workers.optim.adapter_learner import AdapterLearner
from workers.optim.learner import Learner
from workers.roles import Role
from workers.runtime.offload import HOST
from workers.runtime.rounding import local_part

OPTIMIZER_FILE = "optimizer.safetensors"
EVERYTHING = ["model", "optimizer"]


def write_adapter_optimizer(learner: AdapterLearner, folder: Path) -> None:
    save_file(_adapter_optimizer_state(learner), folder / OPTIMIZER_FILE)


def read_adapter_optimizer(learner: AdapterLearner, folder: Path) -> None:
    """Give a new learner the optimizer state in a folder. Before its first step, that is empty."""
    file = folder / OPTIMIZER_FILE
    stored = load_file(file)
    if not all(key.startswith(LOSS_SCALE) for key in stored):
        for matrix in learner.adapter.parameters():
            learner.optimizer.allocate_state(matrix)
    for key, tensor in _adapter_optimizer_state(learner).items():
        if key in stored and stored[key].shape == tensor.shape:
            tensor.copy_(stored[key])
        elif not key.startswith(LOSS_SCALE):  # It may have trained in another precision.
            raise UserError(f"{file} is for another adapter: it has no {key} of the right shape.")


def _adapter_optimizer_state(learner: AdapterLearner) -> State:
    state = {
        f"{name}/{kind}": tensor
        for name, matrix in learner.adapter.matrices().items()
        for kind, tensor in learner.optimizer.state_of(matrix).items()
    }
    scale = learner.loss_scale.state() if learner.loss_scale else {}
    return state | {LOSS_SCALE + name: tensor for name, tensor in scale.items()}


def write_shards(learner: Learner, folder: Path) -> None:
    """Write a whole model's exact weights and its optimizer state. It is a collective."""
    try:
        dcp.save(state_of(learner, EVERYTHING), checkpoint_id=folder / SHARDS)
    except dcp.CheckpointException as error:
        raise OSError(cause_of(error)) from None


def read_model(learner: Learner, role: Role, folder: Path, with_optimizer: bool) -> None:
    """Load a whole model from its shards if it has them, and else from its Hugging Face files."""
    learner.reset_optimizer()
    if (folder / SHARDS).is_dir():
        restore(learner, folder, EVERYTHING if with_optimizer else ["model"], "Use another one.")
        return
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} holds no whole model. Name a Hugging Face model's folder.")
    if _blocks_in(folder) != _blocks_in(role.folder()):
        raise UserError(f"{folder} has another number of layers than {role.model.path}.")
    live = learner.model.changing_tensors()
    for name, whole in file_weights(role.meta_model(), folder, None, checkpoint_names=False):
        shard = live[name].detach()
        if isinstance(shard, DTensor):
            own = distribute_tensor(whole, shard.device_mesh, shard.placements, src_data_rank=None)
            shard.to_local().copy_(own.to_local())
        else:
            shard.copy_(whole)
    learner.model.dither_starting_weights()


def _blocks_in(folder: Path) -> int:
    with WeightFiles(folder) as files:
        return max(map(block_number, files.names))


class Backup:
    """A copy in host memory of a whole model's weights and optimizer state, to undo a load with."""

    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        parameters = learner.model.module.parameters()
        self._with_state = list(filter(learner.optimizer.state_of, parameters))
        self._copies = {key: one.to(HOST, copy=True) for key, one in self._live().items()}

    def put_back(self) -> None:
        self._learner.reset_optimizer()
        for parameter in self._with_state:
            self._learner.optimizer.allocate_state(parameter)
        for key, tensor in self._live().items():
            tensor.copy_(self._copies[key])

    def _live(self) -> State:
        return {key: local_part(one) for key, one in state_of(self._learner, EVERYTHING).items()}
