"""Write a run's or an evaluation's episodes as a Parquet table, or as rows to train on."""

import argparse
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError
from config.log import log
from trainer.cli import run
from trainer.monitoring.episodes import tables
from trainer.monitoring.episodes.fields import SPLITS
from trainer.monitoring.episodes.reader import DUMP_KEYS, EVALUATION, StoredEpisodes
from trainer.monitoring.episodes.training_rows import preference_rows, sft_rows
from trainer.storage.atomic import replacing
from trainer.storage.group_log import GroupLog
from trainer.storage.run_folder import RECORD

WHY_EMPTY = {
    "episodes": "No episode has such a reward. Lower the least reward.",
    "sft": "No episode has messages, a high enough reward, and a reply that ended by itself.",
    "preferences": "No group has a finished reply with a high enough reward, and a worse one.",
}
KINDS = (*WHY_EMPTY, "groups")


def main(arguments: list[str]) -> None:
    options = _parser().parse_args(arguments)
    folder, out = options.run.expanduser().resolve(), options.out.expanduser().absolute()
    is_evaluation = (folder / EVALUATION).is_file()
    if not (is_evaluation or (folder / RECORD).is_file()):
        raise UserError(
            f"{folder} holds neither a run's {RECORD} nor an evaluation's {EVALUATION}. Name the "
            "trainer.default_local_dir of a run, or the --out of an evaluation."
        )
    if out.suffix != ".parquet":
        raise UserError(f"--out: {out} is not named .parquet. Give it that ending.")
    split = options.split or ("validation" if is_evaluation else "train")
    if options.kind == "groups":
        parts: Iterable[pa.Table] = [_groups(folder, split, options.steps, options.min_reward)]
    else:
        stored = StoredEpisodes(folder)
        steps = _steps(stored, split, options.steps)
        _say_what_is_missing(stored, split, steps)
        parts = _tables(stored, split, steps, options.kind, options.min_reward)
    try:
        _write(parts, out, WHY_EMPTY.get(options.kind, ""))
    except OSError as error:
        raise UserError(f"{out} cannot be written ({error}). Name another with --out.") from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m trainer.list_episodes", description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's or an evaluation's folder")
    parser.add_argument("--out", type=Path, required=True, help="the .parquet file to write")
    parser.add_argument("--kind", choices=KINDS, default="episodes", help="what a row is")
    parser.add_argument("--split", choices=SPLITS, help="by default train, unless it is evaluated")
    parser.add_argument("--steps", type=int, nargs="+", metavar="STEP", help="by default all")
    parser.add_argument(
        "--min-reward",
        type=float,
        default=-math.inf,
        metavar="REWARD",
        help="the least reward of an episode, or of a pair's chosen side",
    )
    return parser


def _groups(folder: Path, split: str, steps: list[int] | None, min_reward: float) -> pa.Table:
    """Return the group log, with the text of each prompt."""
    if min_reward > -math.inf:
        raise UserError("A least reward does not apply to groups. Filter them by mean_score.")
    group_log = GroupLog(folder)
    if not len(table := group_log.table(split, steps and set(steps))):
        raise UserError(
            f"{folder} has logged no {split} groups{' at these steps' if steps else ''}. "
            "Evaluations, SFT and runs of earlier releases have no group log: read their episodes."
        )
    prompt_ids = table["prompt_id"].combine_chunks().dictionary_encode()
    texts = group_log.prompts(distinct := prompt_ids.dictionary.to_pylist())
    # Encoding replaces lone surrogates, which Arrow refuses.
    encoded = [texts[key].encode(errors="replace") if key in texts else None for key in distinct]
    prompts = pa.array(encoded, pa.large_string()).take(prompt_ids.indices)
    return table.append_column("prompt", prompts)


def _steps(stored: StoredEpisodes, split: str, wanted: list[int] | None) -> list[int]:
    """Return the stored steps among those that are wanted."""
    if not (steps := stored.steps(split, with_dumps=True)):
        raise UserError(
            f"{stored.folder} holds no {split} episodes. A run keeps them from its first such step "
            "on, unless it learns from given rows or has trainer.sampled_groups=0."
        )
    if not (found := sorted({*steps} & {*(wanted or steps)})):
        raise UserError(
            f"None of these steps has {split} episodes. Name one of the {len(steps)} that have, "
            f"of which the latest are {', '.join(map(str, steps[-10:]))}."
        )
    return found


def _say_what_is_missing(stored: StoredEpisodes, split: str, steps: list[int]) -> None:
    key = f"trainer.{DUMP_KEYS[split]}"
    if not (sampled := {*steps} - stored.whole_steps(split).keys()):
        return
    if (named := stored.dump_settings().get(split)) and not stored.dump_folder(split):
        log.warning(
            "warning: The run's dumps are not in %s=%s, so only its sample is read. If that path "
            "is relative, start from the run's working directory.",
            key,
            named,
        )
    else:
        log.info(
            "These are the episodes that the run has sampled from %d step(s); `kept` says why. To "
            "keep every episode, set %s.",
            len(sampled),
            key,
        )


def _tables(
    stored: StoredEpisodes, split: str, steps: list[int], kind: str, min_reward: float
) -> Iterator[pa.Table]:
    """Yield a table for each step, since all steps' dumps may not fit in memory as records."""
    for step in steps:
        if not (episodes := stored.read(step, split, with_dumps=True)):
            log.warning("warning: The episodes of step %d cannot be read, and are left out.", step)
        if kind == "preferences":
            yield tables.table_of(preference_rows(episodes, min_reward), tables.PREFERENCE_ROWS)
            continue
        if min_reward > -math.inf:
            scored = (one for one in episodes if one["reward"] is not None)
            episodes = [one for one in scored if one["reward"] >= min_reward]
        if kind == "sft":
            yield tables.table_of(sft_rows(episodes), tables.SFT_ROWS)
        else:
            yield tables.table_of(episodes, tables.EPISODES)


def _write(parts: Iterable[pa.Table], out: Path, why_empty: str) -> None:
    filled = filter(len, parts)
    if (first := next(filled, None)) is None:
        raise UserError(why_empty)
    out.parent.mkdir(parents=True, exist_ok=True)
    with replacing(out) as partial, pq.ParquetWriter(partial, first.schema) as writer:
        writer.write_table(first)
        for table in filled:
            writer.write_table(table)


if __name__ == "__main__":
    run(main)
