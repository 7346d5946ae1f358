"""Build a data set as Parquet in verl's schema."""

import argparse
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError
from config.schema.library_tasks import GYM
from trainer.cli import run
from trainer.data import generated, published
from trainer.data.gym_tasks import gym_rows
from trainer.storage.atomic import replacing

GYM_SIZE = 10_000


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.prepare", description=__doc__)
    parser.add_argument("name", choices=[*published.DATA_SETS, *generated.DATA_SETS, GYM])
    parser.add_argument(
        "--source", type=Path, help="a folder with the published files, instead of the hub"
    )
    parser.add_argument(
        "--out", type=Path, required=True, help="the folder for train.parquet and test.parquet"
    )
    parser.add_argument(
        "--task",
        action="append",
        help=f"for {GYM}: a task, or 'task:{{option: value}}'; repeatable",
    )
    parser.add_argument(
        "--size", type=int, help=f"for {GYM}: the questions of each task ({GYM_SIZE:,} by default)"
    )
    options = parser.parse_args(arguments)
    if options.name != GYM and (options.task or options.size):
        raise UserError(f"Only {GYM} takes --task and --size. Leave them out.")
    if options.name in published.DATA_SETS:
        splits = published.DATA_SETS[options.name].build(options.source)
    elif options.source:
        raise UserError(f"{options.name} is generated, and reads no --source. Leave that out.")
    elif options.name == GYM:
        splits = gym_rows(options.task, GYM_SIZE if options.size is None else options.size)
    else:
        splits = generated.DATA_SETS[options.name]()
    for split, rows in splits.items():
        _write(pa.Table.from_pylist(rows), options.out.expanduser() / f"{split}.parquet")


def _write(table: pa.Table, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as partial:
            pq.write_table(table, partial)
    except OSError as error:
        raise UserError(
            f"--out: cannot write {file} ({error.strerror}). Choose another folder."
        ) from None
    print(f"{file}: {len(table)} rows")


if __name__ == "__main__":
    run(main)
