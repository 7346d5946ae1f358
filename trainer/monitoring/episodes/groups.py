"""Turn scored episodes into entries of the group log."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from config.secrets import KnownSecrets
from rollout.batch import Array, Batch, Prompt
from rollout.chat.request import text_of
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.storage.group_log import GroupLog, LoggedGroup

PROMPT_CHARACTERS = 300


class Outcome(NamedTuple):
    """What is left of a group once its episodes are gone."""

    environment: str
    row: int
    """Its prompt's index among the rows that the run uses."""
    scores: Array
    lengths: Array
    dropped: str | None = None
    """Why it was not trained on, if it was not."""


def outcomes_of(batch: Batch, dropped: str | None = None) -> Iterator[Outcome]:
    """Yield the outcome of each group."""
    lengths = batch.row_sums(batch.sampled)
    members = defaultdict(list)
    for index, group_id in enumerate(batch.groups.tolist()):
        members[group_id].append(index)
    for group_id, own in members.items():
        prompt: Prompt = batch.prompts[group_id]
        yield Outcome(prompt.environment, prompt.row, batch.scores[own], lengths[own], dropped)


class GroupWriter:
    """The writer of one split's groups to the log."""

    def __init__(self, log: GroupLog, split: str, rows: MixedRows, keeps_text: bool) -> None:
        self._log, self._split, self._rows, self._keeps_text = log, split, rows, keeps_text

    def write(self, step: int, outcomes: Iterable[Outcome]) -> None:
        """Append a step's groups, with the text of each prompt that the log does not have yet."""
        groups, secrets = [], KnownSecrets()
        for name, row, scores, lengths, dropped in outcomes:
            prompts = self._rows.by_environment[name]
            group = LoggedGroup(
                name, prompts.row_in_data(row), scores, lengths, dropped, data=self._digests[name]
            )
            if self._keeps_text and not self._log.has_prompt(self._split, group):
                text = secrets.hide(text_of(prompts[row].messages[-1]))
                group = group._replace(prompt=_ends_of(text))
            groups.append(group)
        self._log.append(step, self._split, groups)

    @cached_property
    def _digests(self) -> dict[str, str]:
        """A digest of each environment's rows, which may be others after a resume."""
        return {name: _digest(rows) for name, rows in self._rows.by_environment.items()}


def _digest(rows: PromptSet) -> str:
    identities = rows.store.identities[rows.all_rows]
    return hashlib.blake2b(identities.tobytes(), digest_size=4).hexdigest()


def _ends_of(text: str) -> str:
    if len(text) <= PROMPT_CHARACTERS:
        return text
    half = (PROMPT_CHARACTERS - len(" ... ")) // 2
    return f"{text[:half]} ... {text[-half:]}"
