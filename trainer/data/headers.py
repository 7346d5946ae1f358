"""Recognise the columns that Tandem reads, whatever their letter case, spaces and hyphens."""

import functools
import re
from collections.abc import Sequence

from config.schema import DataConfig
from trainer.data.marks import MARK_COLUMNS
from trainer.data.rows import BadRowError, Row, TypedRow
from trainer.data.sft_layouts import LAYOUT_COLUMNS

SEPARATORS = re.compile(r"[\s_-]")


def folded(name: object) -> str:
    """Return the form in which the names of two columns are compared."""
    return SEPARATORS.sub("", str(name)).casefold()


class Headers:
    """A renaming of columns such as `Data Source` to the names that the run reads.

    Others keep theirs.
    """

    def __init__(self, data: DataConfig, is_sft: bool = False, others: Sequence[str] = ()) -> None:
        if is_sft:
            own = [*LAYOUT_COLUMNS, *MARK_COLUMNS, data.messages_key, data.response_key]
            own += [data.tools_key, data.enable_thinking_key]
        else:
            own = ["reward_model", "extra_info", data.reward_fn_key]
            own += filter(None, (data.answer_key, data.agent_name_key))
        shared = filter(None, (data.prompt_key, data.system_key, data.image_key, data.video_key))
        self._known = [*own, *shared, *others]
        self._changes = functools.lru_cache(64)(self._changes_to)

    def renamed(self, row: Row) -> Row:
        """Return the row under the names that the run reads."""
        if not (changes := self._changes(tuple(row))):
            return row
        columns = {changes.get(name, name): value for name, value in row.items()}
        if not isinstance(row, TypedRow):
            return columns
        return TypedRow(
            columns, {changes.get(name, name): kind for name, kind in row.types.items()}
        )

    def _changes_to(self, names: tuple[str, ...]) -> dict[str, str]:
        missing = {folded(name): name for name in self._known if name not in names}
        sources: dict[str, str] = {}
        for name in names:
            if name in self._known or not (wanted := missing.get(folded(name))):
                continue
            if wanted in sources:
                raise BadRowError(
                    wanted, f"both {sources[wanted]!r} and {name!r} could be meant. Rename one."
                )
            sources[wanted] = name
        return {name: wanted for wanted, name in sources.items()}
