"""What differs between runs, or between evaluations, in code, data, settings and versions."""

import difflib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from config.schema.environments import split_key
from config.secrets import KnownSecrets
from config.show import default_settings
from trainer.monitoring.comparison.subject import (
    Subject,
    as_text,
    content_behind,
    differing,
    is_operational,
    traits_of,
)
from trainer.storage.provenance import TANDEM, CodeFile, Provenance

MOST_DIFF_LINES = 600
UNKNOWN = "not recorded"
Table = dict[str, list[str]]
"""The label of each row, with a cell for each subject."""


class FileChange(NamedTuple):
    """How one of the user's files differs from its counterpart."""

    role: str
    """The setting that leads to the file."""
    path: str
    lines: list[str]
    """A unified diff."""
    note: str


@dataclass(frozen=True)
class CodeChange:
    """How the code of some subjects differs from that of the first."""

    before: str
    after: list[str]
    files: list[FileChange]


@dataclass(frozen=True)
class Differences:
    """The differences between some subjects."""

    names: list[str]
    code: list[CodeChange]
    data: Table
    settings: Table
    """Those that can change what is learnt or measured."""
    other_settings: Table
    versions: Table
    gaps: list[str]
    """Sentences that say what cannot be told."""

    @staticmethod
    def between(subjects: dict[str, Subject]) -> "Differences":
        """Compare the subjects' latest starts. A single one's settings meet the defaults."""
        starts = [subject.latest for subject in subjects.values()]
        return Differences(
            list(subjects),
            _code_changes(subjects),
            _table(list(map(_data_of, starts))),
            *_settings(list(subjects.values())),
            _table(list(map(_versions_of, starts))),
            list(_gaps(subjects)),
        )

    @property
    def can_matter(self) -> bool:
        return bool(self.code or self.data or self.settings or self.versions)

    def summary(self) -> str:
        """Return what differs, in the order in which it is likely to matter."""
        files = dict.fromkeys(Path(file.path).name for one in self.code for file in one.files)
        data, versions = _known_to_differ(self.data), _known_to_differ(self.versions)
        others = len(self.other_settings)
        parts = {
            f"code ({_listed([*files])})": files,
            f"data or weights ({_listed(data)})": data,
            _listed([*self.settings]): self.settings,
            f"versions ({_listed(versions)})": versions,
            f"{others} setting(s) that cannot change what is learnt": others,
        }
        return "; ".join(text for text, is_present in parts.items() if is_present)


def resumes_of(run: Subject) -> dict[int, Differences]:
    """Return what a run has changed, by the step after which it has resumed."""
    changes = {}
    for number, start in enumerate(run.starts[1:]):
        stages = {
            f"up to step {start.step:,}": run.at_start(number),
            f"after step {start.step:,}": run.at_start(number + 1),
        }
        changes[start.step] = Differences.between(stages)
    return {step: change for step, change in changes.items() if change.can_matter}


def _listed(names: list[str], most: int = 4) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def _known_to_differ(table: Table) -> list[str]:
    return [label for label, cells in table.items() if len(set(cells) - {UNKNOWN}) > 1]


def _gaps(subjects: dict[str, Subject]) -> Iterator[str]:
    if unrecorded := [name for name, subject in subjects.items() if not subject.starts]:
        yield (
            f"There is no record of the code, data and versions of {_listed(unrecorded)}, as with "
            "all from earlier releases. So the report cannot tell whether those differ."
        )
    for name, subject in subjects.items():
        if subject.starts and subject.starts[0].step > subject.first_step:
            yield f"{name} has no record of its code up to step {subject.starts[0].step:,}."
    commits = [one.latest.commits.get(TANDEM) for one in subjects.values() if one.latest]
    if len(commits) > 1 and any(commit and commit.is_dirty for commit in commits):
        yield "Tandem itself had uncommitted changes, and the report cannot tell if those differ."


def _settings(subjects: list[Subject]) -> tuple[Table, Table]:
    columns = [subject.settings for subject in subjects]
    is_by_content = len(subjects) > 1 and all(subject.starts for subject in subjects)
    traits = traits_of(subjects)[0]
    if len(columns) == 1:
        columns.append(default_settings(columns[0]))
    tables: tuple[Table, Table] = {}, {}
    for key in differing(columns):
        is_path = is_by_content and content_behind(key) and key not in traits
        has_only_moved = is_path and len({as_text(one.digests_behind(key)) for one in subjects}) < 2
        is_minor = bool(is_operational(key) or has_only_moved)
        tables[is_minor][key] = [as_text(column.get(key)) for column in columns]
    # Those of a single environment follow those of the whole run.
    return dict(sorted(tables[0].items(), key=lambda row: split_key(row[0])[0])), tables[1]


def _table(columns: list[dict[str, str] | None]) -> Table:
    """Return the rows that differ among the columns that are known, or all rows of a single one."""
    known = [column for column in columns if column is not None]
    labels: Any = known[0] if len(known) == 1 else differing(known)
    return {
        label: [UNKNOWN if column is None else column.get(label, "none") for column in columns]
        for label in labels
    }


def _data_of(start: Provenance | None) -> dict[str, str] | None:
    if not start:
        return None
    rows = {name: f"{one.count:,} rows, digest {one.digest}" for name, one in start.data.items()}
    return rows | {f"{role}'s weights": f"digest {one[:12]}" for role, one in start.weights.items()}


def _versions_of(start: Provenance | None) -> dict[str, str] | None:
    if not start:
        return None
    commits = {
        f"commit of {owner}": commit.id[:12] + (", with changes" if commit.is_dirty else "")
        for owner, commit in start.commits.items()
    }
    return commits | start.packages


def _code_changes(subjects: dict[str, Subject]) -> list[CodeChange]:
    recorded = {name: one.latest.code for name, one in subjects.items() if one.latest}
    first = next(iter(recorded), "")
    changes: dict[str, CodeChange] = {}
    for name, code in recorded.items():
        digests = as_text({role: file.digest for role, file in code.items()})
        if digests in changes:
            changes[digests].after.append(name)
        elif files := list(_file_changes(recorded[first], code)):
            changes[digests] = CodeChange(first, [name], files)
    return list(changes.values())


def _file_changes(before: dict[str, CodeFile], after: dict[str, CodeFile]) -> Iterator[FileChange]:
    shown = set()  # One file may be both the reward and a plugin.
    for role in before | after:
        old, new = before.get(role), after.get(role)
        digests = old and old.digest, new and new.digest
        if digests[0] != digests[1] and (old, new) not in shown:
            shown.add((old, new))
            paths = dict.fromkeys(file.path for file in (old, new) if file)
            yield FileChange(role, " -> ".join(paths), *_diff(old, new))


def _diff(old: CodeFile | None, new: CodeFile | None) -> tuple[list[str], str]:
    note = "It is new." if not old else "It is gone." if not new else ""
    if any(file and file.text is None for file in (old, new)):
        reason = "Its text was not kept, since it is too large, is binary or may hold secrets."
        return [], f"{note or 'It differs.'} {reason}"
    before, after = KnownSecrets().hide([file.text if file else "" for file in (old, new)])
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))[2:]
    if len(lines) > MOST_DIFF_LINES:
        note += f" The diff has {len(lines):,} lines, of which these are the first."
    if not lines and not note:
        note = "It differs only in a hidden value, or in how its lines end."
    return lines[:MOST_DIFF_LINES], note.strip()
