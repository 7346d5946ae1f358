"""The data that a user's sampler is shown, and the data that it may keep in a checkpoint.

A checkpoint may be someone else's, so a stored state is only data. It may name `PromptResult` by
this module's path, which is therefore part of the format.
"""

import functools
import importlib
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tandem_internal.safe_pickle import load_pickle
from trainer.data.prompts import PromptSet

DATA_TYPES = {
    "builtins": (
        "bool bytearray bytes complex dict float frozenset int list range set slice str tuple"
    ),
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
    "random": "Random",
    "types": "SimpleNamespace",
    "numpy": "dtype",
    "numpy._core.multiarray": "scalar",
    "numpy._core.numeric": "_frombuffer",
    "numpy.random._pickle": "__bit_generator_ctor __generator_ctor __randomstate_ctor",
    "numpy.random._mt19937": "MT19937",
    "numpy.random._pcg64": "PCG64 PCG64DXSM",
    "numpy.random._philox": "Philox",
    "numpy.random._sfc64": "SFC64",
    "numpy.random.bit_generator": "SeedSequence __pyx_unpickle_SeedSequence",
    "torch": "Size device",
    "torch._C": "Generator",
    "torch._utils": "_rebuild_tensor_v2",
    "trainer.data.user_sampler": "PromptResult",
}


class PromptResult(NamedTuple):
    """How the responses to one prompt did."""

    row: int
    scores: list[float]
    """They leave out the responses whose reward has failed."""


class SamplerRows(Sequence[dict[str, Any]]):
    """The training rows as a sampler sees them. Each is read when it is asked for."""

    def __init__(self, prompts: PromptSet) -> None:
        self._prompts = prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        example = self._prompts[row]
        names = "messages", "data_source", "ground_truth", "extra_info"
        return {name: getattr(example, name) for name in names}


def load_state(content: bytes, sampler_class: type) -> Any:
    """Unpickle plain data, and objects of the classes that the sampler's own file defines."""
    return load_pickle(content, functools.partial(_resolve, sampler_class.__module__))


def _resolve(own_module: str, module: str, name: str) -> Any:
    if stand_in := STAND_INS.get((module, name)):
        return stand_in
    if name in DATA_TYPES.get(module, "").split():
        return getattr(importlib.import_module(module), name)
    if module != own_module:
        return None
    found: Any = importlib.import_module(module)
    for part in name.split("."):
        found = vars(found).get(part)
        # What that file has merely imported is not the user's own.
        if not isinstance(found, type) or found.__module__ != own_module:
            return None
    return found


def _empty_array(*_: Any) -> Any:
    """Return an array for the pickle to fill. NumPy's own class would also take raw pointers."""
    return np.empty(0)


def _torch_storage(content: bytes) -> Any:
    """Read a tensor's memory. torch's own function for this would unpickle anything."""
    import torch  # Few samplers need it.

    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


STAND_INS = {
    ("numpy", "ndarray"): _empty_array,
    ("numpy._core.multiarray", "_reconstruct"): _empty_array,
    ("torch.storage", "_load_from_bytes"): _torch_storage,
}
