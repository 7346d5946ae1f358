"""Read what a run has stored of its episodes."""

import tempfile
from collections.abc import Iterable
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from tandem.errors import UserError
from tandem.process import run_command
from tandem.results import Evaluation, Result

if TYPE_CHECKING:
    import pyarrow as pa

Kind = Literal["episodes", "groups", "sft", "preferences"]
Split = Literal["train", "validation"]


def episodes(
    run: str | PathLike[str] | Result | Evaluation,
    kind: Kind = "episodes",
    *,
    split: Split | None = None,
    steps: int | Iterable[int] | None = None,
    min_reward: float | None = None,
) -> "pa.Table":
    """Return the episodes of a run or an evaluation as a pyarrow table, as `tandem episodes` does.

    A run keeps a sample of them, unless `trainer.rollout_data_dir` is set. The kind "groups" has
    every group's scores, and "sft" and "preferences" are rows for `sft` and `dpo`.
    """
    import pyarrow.parquet as pq

    folder = run.folder if isinstance(run, Result | Evaluation) else run
    if not isinstance(folder, str | PathLike):
        raise UserError(f"run must be a folder, or what a call has returned, not {run!r:.60}.")
    flags = [_choice("kind", kind, get_args(Kind))]
    if split is not None:
        flags.append(_choice("split", split, get_args(Split)))
    if min_reward is not None:
        if not isinstance(min_reward, Real):
            raise UserError(f"min_reward must be a number, not {min_reward!r:.60}.")
        flags.append(f"--min-reward={float(min_reward)}")
    if steps is not None:
        flags += ["--steps", *_numbers(steps)]
    with tempfile.TemporaryDirectory(prefix="tandem-") as temporary:
        out = Path(temporary, "episodes.parquet")
        run_command("episodes", [str(Path(folder).expanduser().absolute()), f"--out={out}", *flags])
        return pq.read_table(out)


def _choice(name: str, value: str, choices: tuple[str, ...]) -> str:
    if value not in choices:
        raise UserError(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}.")
    return f"--{name}={value}"


def _numbers(steps: int | Iterable[int]) -> list[str]:
    listed = list(steps) if isinstance(steps, Iterable) else [steps]
    if not listed or not all(isinstance(step, Integral) for step in listed):
        raise UserError(f"steps must be a whole number or several, not {steps!r:.60}.")
    return [str(int(step)) for step in listed]
