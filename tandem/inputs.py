"""Turn a call's Python objects into what a command takes: files, and overrides that name them."""

import base64
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from tandem.environment import Data, Environment
from tandem.errors import UserError
from tandem.pickling import pickled
from tandem.sources import source_of
from tandem_internal.paths import DIGEST_MARK, ENVIRONMENT_NAME, SOURCE_MARK

Settings = Sequence[str] | Mapping[str, Any] | str | os.PathLike[str]
"""A list of overrides and flags, a dict with nested or dotted keys, or the path of a YAML file."""
# A resume compares only the first line, since a pickle differs from one process to the next.
LOADER = """{digest}
{source}
import base64, pickle, sys
sys.path += [folder for folder in {path!r} if folder not in sys.path]
globals().update(pickle.loads(base64.b64decode({code!r})))
"""


class Inputs:
    """The arguments of one command. Its files are written to `folder`."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder = folder
        if isinstance(settings, Mapping):
            file = folder / "settings.yaml"  # JSON is YAML.
            file.write_text(
                json.dumps(settings, ensure_ascii=False, default=_setting_value), encoding="utf-8"
            )
            settings = file
        if not isinstance(settings, str | os.PathLike):
            self.arguments = list(map(str, settings))
        elif (file := Path(settings).expanduser()).is_file():
            self.arguments = [
                f"--config-path={file.absolute().parent}",
                f"--config-name={file.name}",
            ]
        else:
            raise UserError(
                f"settings: there is no file {settings}. Give a YAML file, a dict, or a list of "
                "overrides."
            )

    def add_environments(self, environments: Sequence[Environment]) -> None:
        names = [getattr(one, "name", None) for one in environments]
        for one in environments:
            if not isinstance(one, Environment):
                raise UserError(f"environments: {one!r:.60} is not a tandem.Environment.")
            if not (isinstance(one.name, str) and ENVIRONMENT_NAME.fullmatch(one.name)):
                raise UserError(
                    f"{one.name!r:.80} cannot name an environment. Use up to 64 letters, digits, - "
                    "and _."
                )
            if names.count(one.name) > 1:
                raise UserError(f"Two environments are named {one.name}. Give each its own name.")
            (folder := self._folder / one.name).mkdir()
            own = Inputs(folder, _as_overrides(one.settings))
            own.arguments.insert(0, f"weight={float(one.weight)!r}")
            own.add_data(one.train_data, one.val_data)
            own.add_code(one.rewards, one.reward_weights, one.agent)
            self.arguments += [
                f"environments.{one.name}.{key.lstrip('+')}" for key in own.arguments
            ]

    def set(self, key: str, value: str | Sequence[str | float]) -> None:
        self.arguments.append(f"{key}={_written(value)}")

    def add_data(self, training: Data | None, validation: Data | None) -> None:
        for split, data in (("train", training), ("val", validation)):
            if data is not None:
                is_several = (
                    isinstance(data, list | tuple) and data and not isinstance(data[0], Mapping)
                )
                named = (
                    {f"{split}_data_{number}": one for number, one in enumerate(data)}
                    if is_several
                    else {f"{split}_data": data}
                )
                self.set(
                    f"data.{split}_files",
                    [self._data_file(name, one) for name, one in named.items()],
                )

    def add_code(self, rewards: Any, weights: Sequence[float] | None, agent: Any) -> None:
        functions: dict[str, Callable[..., Any]] = {}
        for number, function in enumerate([rewards] if callable(rewards) else rewards, start=1):
            if not callable(function):
                raise UserError(f"rewards: {function!r:.60} is not a function.")
            name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
            name = name if re.fullmatch(r"[A-Za-z_]\w*", name) else "reward"
            functions[f"{name}_{number}" if name in (*functions, "reward") else name] = function
        if functions:
            file = self._code_file("rewards", functions)
            self.set("reward.functions", [f"{file}:{name}" for name in functions])
        if weights is not None:
            self.set("reward.weights", list(map(float, weights)))
        if isinstance(agent, str):
            self.set("actor_rollout_ref.rollout.agent.command", agent)
        elif agent is not None:
            self.set(
                "actor_rollout_ref.rollout.agent.path",
                str(self._code_file("agent", {"run": agent})),
            )

    def _data_file(self, name: str, data: Data) -> str:
        if isinstance(data, str | os.PathLike):
            return os.fspath(data)
        if isinstance(data, Mapping):
            raise UserError(
                f"{name} is a dict, and must be rows. Choose one of "
                f"{', '.join(map(str, data)):.100}, or turn a dict of columns into a list of rows."
            )
        # This keeps a Dataset's images encoded.
        if hasattr(data, "with_format") and hasattr(data, "to_parquet"):
            data.with_format(None).to_parquet(file := self._folder / f"{name}.parquet")
            return str(file)
        with (file := self._folder / f"{name}.jsonl").open("w") as lines:
            for number, row in enumerate(_rows_of(name, data), start=1):
                try:
                    lines.write(json.dumps(row, default=_cell_value) + "\n")
                except (TypeError, ValueError, RecursionError) as error:
                    raise UserError(
                        f"{name}, row {number}: {error}. Turn it into text, numbers, lists and "
                        "dicts."
                    ) from None
        return str(file)

    def _code_file(self, name: str, objects: Mapping[str, Any]) -> Path:
        """Write a Python file that defines these objects when it is imported."""
        code = base64.b64encode(pickled(objects, name)).decode()
        path = [str(Path(folder).absolute()) for folder in sys.path]
        text, digest = source_of(objects)
        loader = LOADER.format(
            digest=DIGEST_MARK + digest, source=SOURCE_MARK + json.dumps(text), path=path, code=code
        )
        (file := self._folder / f"{name}.py").write_text(loader, encoding="utf-8")
        return file


def _as_overrides(settings: Sequence[str] | Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return an environment's settings as a list, since they have no YAML file of their own."""
    if not isinstance(settings, Mapping):
        return [settings] if isinstance(settings, str) else list(settings)
    overrides = []
    for name, value in json.loads(json.dumps(settings, default=_setting_value)).items():
        if isinstance(value, dict):
            overrides += _as_overrides(value, f"{prefix}{name}.")
        else:
            overrides.append(f"{prefix}{name}={_written(value)}")
    return overrides


def _written(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{_written(one)}" for name, one in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_written, value))}]"
    return _quoted(value) if isinstance(value, str) else json.dumps(value)


def _rows_of(name: str, data: Data) -> Iterable[Any]:
    if hasattr(data, "itertuples"):  # This is pandas, which has several kinds of missing value.
        data = data.reset_index(drop=not any(data.index.names))
        short_floats = [name for name, kind in data.dtypes.items() if str(kind) == "float32"]
        # Otherwise 0.1 would become 0.10000000149.
        data[short_floats] = data[short_floats].astype(str).astype(float)
        return data.astype(object).where(data.notna(), None).to_dict("records")
    for method in ("to_dicts", "to_pylist"):  # These are Polars' and pyarrow's.
        if hasattr(data, method):
            return getattr(data, method)()
    if not isinstance(data, Iterable):
        raise UserError(
            f"{name} must be a path, a list of dicts, a data frame or a Dataset, not {data!r:.60}."
        )
    return data


def _cell_value(value: Any) -> Any:
    if any(kind.__module__ == "PIL.Image" for kind in type(value).__mro__):
        value.convert("RGBA").save(file := io.BytesIO(), "PNG")
        value = file.getvalue()
    if isinstance(value, bytes):  # The reader of images takes this form.
        return f"data:;base64,{base64.b64encode(value).decode()}"
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, os.PathLike | Decimal) or hasattr(value, "isoformat"):
        return str(value)
    raise TypeError(f"a value of the type {type(value).__name__} cannot be stored")


def _setting_value(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping | Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise UserError(
        f"settings: {value!r:.60} cannot be a setting. Give text, numbers, lists and dicts."
    )


def _quoted(value: str) -> str:
    """Write a value in Hydra's grammar, so that none of it is read as interpolation or syntax."""
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return (
        "'"
        + re.sub(r"(\\*)('|\Z)", lambda match: 2 * match[1] + (match[2] and "\\'"), literal)
        + "'"
    )
