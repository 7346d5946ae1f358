"""Let a user's class choose the next prompts (`data.sampler`), in Tandem's form or in verl's."""

import base64
import dataclasses
import importlib
import operator
import pickle
import random
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from omegaconf import OmegaConf

from config.errors import StopError, UserError, first_line
from config.schema import DataConfig
from config.user_code import callable_in, import_file, user_imports_first
from reward.verl_imports import stand_in_for_verl
from rollout.batch import Batch, objects
from trainer.data.prompts import PromptSet
from trainer.data.sampler_state import load_state

KEY = "data.sampler"


class PromptResult(NamedTuple):
    """How the responses to one prompt did."""

    row: int
    scores: list[float]
    """They leave out the responses whose reward has failed."""


class _Rows(Sequence[dict[str, Any]]):
    """The training rows as a sampler sees them.

    They are read from the store when they are asked for.
    """

    def __init__(self, prompts: PromptSet) -> None:
        self._prompts = prompts

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[index] for index in range(len(self))[row]]
        example = self._prompts[row]
        return {
            name: getattr(example, name)
            for name in ("messages", "data_source", "ground_truth", "extra_info")
        }


class UserSampler:
    """The user's sampler.

    One with `choose` has Tandem's form, and one that is iterated over has verl's.
    """

    def __init__(self, prompts: PromptSet, config: DataConfig) -> None:
        self._rows = _Rows(prompts)
        self._options = OmegaConf.create(dataclasses.asdict(config) | config.custom_cls.options)
        kind = _sampler_class(config)
        self._is_verls = not hasattr(kind, "choose")
        self._iterator: Iterator[Any] = iter(())
        self._yielded = 0
        """How many rows the current iterator has given."""
        self._origin = b""
        """The sampler's attributes and the global random generators as they were when that iterator
        was created."""
        self._results: list[Batch] = []
        with _blaming_the_sampler("could not be created", UserError):
            self._sampler = (
                kind(data_source=self._rows, data_config=self._options)
                if self._is_verls
                else kind(self._rows)
            )
        # A state that cannot be saved should end the run now, and not at its first checkpoint.
        self.state()

    def choose(self, count: int) -> list[int]:
        with _blaming_the_sampler("failed to choose rows"):
            chosen = (
                [self._next() for _ in range(count)]
                if self._is_verls
                else self._sampler.choose(count)
            )
            rows = list(map(operator.index, chosen))
        if len(rows) != count or not all(0 <= row < len(self._rows) for row in rows):
            raise StopError(
                f"{KEY} must give {count} row numbers from 0 to {len(self._rows) - 1}, and gave "
                f"{rows!r:.200}."
            )
        return rows

    def observe(self, group: Batch) -> None:
        """Note a group that has been scored, whether or not it is trained on."""
        self._results.append(group.only("scores"))

    def end_step(self) -> None:
        """Tell the sampler of the groups since the last call."""
        groups, self._results = self._results, []
        if groups and hasattr(self._sampler, "update"):
            with _blaming_the_sampler("failed in `update`"):
                self._sampler.update(
                    self._as_verls_batch(groups)
                    if self._is_verls
                    else list(map(_result_of, groups))
                )

    def state(self) -> str:
        """Return what a checkpoint keeps: the sampler's `state_dict()`, or else its attributes."""
        need = "needs `state_dict` and `load_state_dict` with plain data, as it cannot be saved"
        with _blaming_the_sampler(need, UserError):
            state = (
                self._sampler.state_dict()
                if hasattr(self._sampler, "state_dict")
                else self._attributes()
            )
            pickled = pickle.dumps((state, self._origin, self._yielded))
            load_state(pickled, type(self._sampler))  # A resume must not be the first to refuse it.
            return base64.b64encode(pickled).decode()

    def restore(self, stored: str) -> None:
        with _blaming_the_sampler("cannot take the checkpoint's state", UserError):
            state, origin, yielded = load_state(base64.b64decode(stored), type(self._sampler))
            if hasattr(self._sampler, "state_dict"):
                self._sampler.load_state_dict(state)
                return
            # An iterator cannot be saved, so it is created again as it was, and skips what it had
            # given.
            if origin:
                attributes, python_state, numpy_state = load_state(origin, type(self._sampler))
                vars(self._sampler).update(attributes)
                random.setstate(python_state)
                np.random.set_state(numpy_state)
                for _ in range(yielded):
                    self._next()
            vars(self._sampler).update(state)

    def _attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._sampler).items()
            if value is not self._rows and value is not self._options
        }

    def _next(self) -> Any:
        if (row := next(self._iterator, None)) is None:
            if not hasattr(self._sampler, "state_dict"):
                self._origin = pickle.dumps(
                    (self._attributes(), random.getstate(), np.random.get_state())
                )
            self._iterator, self._yielded = iter(self._sampler), 0
            row = next(self._iterator, None)
        self._yielded += 1
        return row

    def _as_verls_batch(self, groups: list[Batch]) -> SimpleNamespace:
        """Return the parts of verl's `DataProto` that a curriculum reads."""
        import torch  # Only this form of sampler needs it.

        batch = Batch.concat(groups)
        batch = batch.where(~np.isnan(batch.scores) & (batch.lengths > 0))
        rows = [self._rows[batch.prompts[group_id].row] for group_id in batch.groups.tolist()]
        places = np.arange(batch.lengths.max(initial=0))
        scores = torch.tensor(
            (places == batch.lengths[:, None] - 1) * batch.scores[:, None], dtype=torch.float32
        )
        tensors = {"token_level_scores": scores, "token_level_rewards": scores}
        tensors["response_mask"] = torch.tensor(places < batch.lengths[:, None]).long()
        others = {
            name: objects([row[name] for row in rows]) for name in ("data_source", "extra_info")
        }
        others["index"] = objects([row["extra_info"].get("index", 0) for row in rows])
        return SimpleNamespace(
            batch=tensors, non_tensor_batch=others | {"uid": objects(list(map(str, batch.groups)))}
        )


def _result_of(group: Batch) -> PromptResult:
    [prompt] = group.prompts.values()
    return PromptResult(prompt.row, group.scores[~np.isnan(group.scores)].tolist())


def _sampler_class(config: DataConfig) -> Any:
    path, name = config.sampler.class_path or "", config.sampler.class_name or ""
    stand_in_for_verl()
    if path.startswith("pkg://"):
        with _blaming_the_sampler("cannot be imported", UserError):
            module = importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
    else:
        with user_imports_first(file := Path(path.removeprefix("file://")).expanduser()):
            module = import_file(file, f"{KEY}.class_path")
    kind = callable_in(module, name, f"{KEY}.class_name")
    if not (hasattr(kind, "choose") or hasattr(kind, "__iter__")):
        raise UserError(
            f"{KEY}.class_name: {name} needs a method `choose(count)`, or `__iter__` as in verl."
        )
    return kind


@contextmanager
def _blaming_the_sampler(what: str, error_class: type[Exception] = StopError) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        cause = (
            f"{type(error).__name__}: {first_line(error)} ({frame.filename}, line {frame.lineno})"
        )
        raise error_class(f"{KEY}: the sampler {what}: {cause}") from None
