"""Let a user's class choose the next prompts (`data.sampler`), in Tandem's form or in verl's."""

import base64
import dataclasses
import importlib
import operator
import pickle
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from config.errors import StopError, UserError, first_line
from config.schema import DataConfig
from config.user_code import callable_in, import_file, user_imports_first
from reward.verl_imports import stand_in_for_verl
from rollout.batch import Batch, objects
from trainer.curriculum.base import Curriculum, Group, known
from trainer.data.prompts import PromptSet
from trainer.data.user_sampler import PromptResult, SamplerRows, load_state
from trainer.monitoring.metrics import Metrics

KEY = "data.sampler"


class UserSampler(Curriculum):
    """The curriculum whose rows are chosen by a user's class. An epoch is then only a count.

    A class with `choose` has Tandem's form, and one that is iterated over has verl's.
    """

    def __init__(
        self, inner: Curriculum, prompts: PromptSet, config: DataConfig, state: str = ""
    ) -> None:
        self.inner = inner
        self._rows = SamplerRows(prompts)
        self._options = OmegaConf.create(dataclasses.asdict(config) | config.custom_cls.options)
        kind = _sampler_class(config)
        self._is_verls = not hasattr(kind, "choose")
        self._iterator: Iterator[Any] = iter(())
        self._yielded = 0
        """How many rows the current iterator has given."""
        self._origin = b""
        """The sampler's attributes and the global random generators when that iterator began."""
        self._scored: list[Batch] = []
        with _blaming_the_sampler("could not be created", UserError):
            if self._is_verls:
                self._sampler = kind(data_source=self._rows, data_config=self._options)
            else:
                self._sampler = kind(self._rows)
        # A state that cannot be saved should end the run now, and not at its first checkpoint.
        self.state_dict()
        if state:
            with _blaming_the_sampler("cannot take the checkpoint's state", UserError):
                self._restore(state)

    def draw(self, count: int, step: int) -> list[Group]:
        choose = self._iterate if self._is_verls else self._sampler.choose
        with _blaming_the_sampler("failed to choose rows"):
            rows = list(map(operator.index, choose(count)))
        if len(rows) != count or not all(0 <= row < len(self._rows) for row in rows):
            raise StopError(
                f"{KEY} must give {count} row numbers from 0 to {len(self._rows) - 1}, and gave "
                f"{rows!r:.200}."
            )
        turns = zip(self.inner.draw(count, step), rows, strict=True)
        return [Group(turn.id, row, turn.size, step) for turn, row in turns]

    def release(self, group: Group, step: int) -> None:
        self.inner.release(group, step)
        self._scored.append(group.scored.only("scores"))

    def end_step(self, batch: Batch, surplus: int, step: int) -> Metrics:
        """Tell the sampler of the groups that were scored, whether or not they are trained on."""
        if self._scored and hasattr(self._sampler, "update"):
            as_results = self._as_verls_batch if self._is_verls else _as_results
            with _blaming_the_sampler("failed in `update`"):
                self._sampler.update(as_results(self._scored))
        self._scored.clear()
        return self.inner.end_step(batch, surplus, step)

    def state_dict(self) -> dict[str, Any]:
        """Add the sampler's own `state_dict()`, or else its attributes."""
        with _blaming_the_sampler(
            "needs `state_dict` and `load_state_dict` with plain data, as it cannot be saved",
            UserError,
        ):
            state = getattr(self._sampler, "state_dict", self._attributes)()
            pickled = pickle.dumps((state, self._origin, self._yielded))
            load_state(pickled, type(self._sampler))  # A resume must not be the first to refuse it.
        return self.inner.state_dict() | {"sampler_state": base64.b64encode(pickled).decode()}

    def _restore(self, stored: str) -> None:
        state, origin, yielded = load_state(base64.b64decode(stored), type(self._sampler))
        if hasattr(self._sampler, "state_dict"):
            self._sampler.load_state_dict(state)
            return
        # An iterator cannot be saved, so it is created again as it was, and skips what it gave.
        if origin:
            attributes, python_state, numpy_state = load_state(origin, type(self._sampler))
            vars(self._sampler).update(attributes)
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            list(self._iterate(yielded))
        vars(self._sampler).update(state)

    def _attributes(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._sampler).items()
            if value is not self._rows and value is not self._options
        }

    def _iterate(self, count: int) -> Iterator[Any]:
        """Yield the next rows of a sampler of verl's, which starts over whenever it has run out."""
        for _ in range(count):
            if (row := next(self._iterator, None)) is None:
                if not hasattr(self._sampler, "state_dict"):
                    origin = self._attributes(), random.getstate(), np.random.get_state()
                    self._origin = pickle.dumps(origin)
                self._iterator = iter(self._sampler)
                self._yielded = 0
                row = next(self._iterator, None)
            self._yielded += 1
            yield row

    def _as_verls_batch(self, groups: list[Batch]) -> SimpleNamespace:
        """Return the parts of verl's `DataProto` that a curriculum reads."""
        import torch  # Only this form of sampler needs it.

        batch = Batch.concat(groups)
        batch = batch.where(~np.isnan(batch.scores) & (batch.lengths > 0))
        rows = [self._rows[batch.prompts[group_id].row] for group_id in batch.groups.tolist()]
        places = np.arange(batch.lengths.max(initial=0))
        is_last = places == batch.lengths[:, None] - 1
        scores = torch.tensor(is_last * batch.scores[:, None], dtype=torch.float32)
        tensors = {
            "token_level_scores": scores,
            "token_level_rewards": scores,
            "response_mask": torch.tensor(places < batch.lengths[:, None]).long(),
        }
        others = {
            "data_source": objects([row["data_source"] for row in rows]),
            "extra_info": objects([row["extra_info"] for row in rows]),
            "index": objects([row["extra_info"].get("index", 0) for row in rows]),
            "uid": objects(list(map(str, batch.groups))),
        }
        return SimpleNamespace(batch=tensors, non_tensor_batch=others)


def _as_results(groups: list[Batch]) -> list[PromptResult]:
    return [
        PromptResult(prompt.row, known(group.scores).tolist())
        for group in groups
        for prompt in group.prompts.values()
    ]


def _sampler_class(config: DataConfig) -> Any:
    path, name = config.sampler.class_path or "", config.sampler.class_name or ""
    stand_in_for_verl()
    if path.startswith("pkg://"):
        with _blaming_the_sampler("cannot be imported", UserError):
            module = importlib.import_module(path.removeprefix("pkg://").replace("/", "."))
    else:
        file = Path(path.removeprefix("file://")).expanduser()
        with user_imports_first(file):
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
        raise error_class(
            f"{KEY}: the sampler {what}: {type(error).__name__}: {first_line(error)} "
            f"({frame.filename}, line {frame.lineno})"
        ) from None
