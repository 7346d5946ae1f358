"""Keep each environment's place in a run's snapshot, and find it again after a resume.

A run of one environment keeps its place in the run's own progress. In a run of several, that
progress only counts the trained prompts. An environment that is removed keeps its place, without
its unfinished groups, for the case that it comes back.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from config.log import log
from config.schema import Config
from rollout.batch import IDS_PER_ENVIRONMENT
from trainer.data.mixed_rows import MixedRows
from trainer.episodes.backlog import read_snapshot
from trainer.storage.checkpoint import Backlog, Checkpoint, Progress
from trainer.storage.snapshot import Snapshot, folder_of


def own_snapshot(snapshot: Snapshot, environment: str) -> Snapshot:
    return snapshot.environments[environment] if environment else snapshot


def joined_snapshot(earlier: Snapshot, own: dict[str, Snapshot], batch_size: int) -> Snapshot:
    """Return a run's snapshot after a step, from those of its environments."""
    if "" in own:
        return own[""]
    places = earlier.progress.environments | {name: one.progress for name, one in own.items()}
    step = earlier.step + 1
    return Snapshot(Progress(step, step * batch_size, environments=places), environments=own)


def _in_time(place: Progress, config: Config) -> Progress:
    """Return a place without the groups that a share which has shrunk could not train in time."""
    mode, backlog = config.mode, place.backlog
    if mode.drops_stale:
        return place
    kept: list[int] = []
    for index, age in enumerate(backlog.ages):
        if mode.room_in_time(place.step - age, place.step) > len(kept):
            kept.append(index)
    if dropped := len(backlog.ages) - len(kept):
        note = f"{dropped} unfinished groups are dropped, since they would now become too stale."
        log.warning("note: %s", config.membership.about(note))
    by_group: dict[str, Any] = {
        name: [column[index] for index in kept]
        for name in ("draws", "ages", "rows", "prompts", "sizes")
        if (column := getattr(backlog, name))
    }
    return replace(place, backlog=replace(backlog, **by_group))


def starting_snapshot(
    checkpoint: Checkpoint | None,
    config: Config,
    rows: MixedRows,
    earlier_names: Mapping[str, str],
    changes: Mapping[str, Collection[str]],
) -> Snapshot:
    """Return what a run goes on from.

    `earlier_names` has the checkpoint's name of each environment that it knows, and `changes` what
    has changed in each.
    """
    run = checkpoint.record.progress if checkpoint else Progress()
    stored = run.environments or ({"": run} if checkpoint else {})
    first_id = max((one.first_id + IDS_PER_ENVIRONMENT for one in stored.values()), default=0)
    own = {}
    for name, settings in config.by_environment.items():
        if not settings.trains:
            continue
        earlier = earlier_names.get(name, name)
        if checkpoint and earlier in stored:
            place = replace(stored[earlier], step=run.step)
            record = replace(
                checkpoint.record, progress=_in_time(place, settings) if name else place
            )
            part = Checkpoint(folder_of(earlier, checkpoint.folder), record)
            own[name] = read_snapshot(part, settings, rows.by_environment[name], changes[name])
            continue
        if checkpoint:
            log.info("%s", settings.membership.about("It is new, and starts at its first row."))
        own[name] = Snapshot(Progress(run.step, first_id=first_id))
        first_id += IDS_PER_ENVIRONMENT
    if "" in own:
        place = own[""].progress
        kept = ("algorithm_state", "metrics", "weight_version")
        return replace(own[""], progress=replace(place, **{key: getattr(run, key) for key in kept}))
    in_use = {earlier_names.get(name, name) for name in own}
    removed = {
        name: replace(place, backlog=Backlog())
        for name, place in run.environments.items()
        if name not in in_use
    }
    progress = replace(
        run,
        prompts_drawn=run.step * config.data.train_batch_size,
        backlog=Backlog(),
        environments=removed | {name: one.progress for name, one in own.items()},
    )
    return Snapshot(progress, environments=own)
