"""Give each environment its rows of a file that several read, by the column `agent_name`."""

from collections.abc import Iterable, Iterator

from config.errors import UserError
from config.schema.environments import Membership
from trainer.data.blocks import Block
from trainer.data.rows import LocatedRow

Part = LocatedRow | Block


def own_rows(
    parts: Iterable[Part], pattern: str, column: str, membership: Membership
) -> Iterator[Part]:
    """Yield the rows that name this environment, or all if none names an environment."""
    readers = membership.readers_of(pattern)
    first_unnamed = first_named = None
    for part in _as_rows_if_named(parts, column):
        if isinstance(part, Block):
            first_unnamed = first_unnamed or f"{part.origin.file}, row {part.rows_before + 1}"
            yield part
            continue
        location, row = part
        name = row.get(column) if isinstance(row, dict) else None
        if not (isinstance(name, str) and name in membership.names):
            first_unnamed = first_unnamed or location
            yield part
            continue
        first_named = first_named or location
        if name not in readers:
            raise UserError(
                f"{location}, column {column}: the row asks for the environment {name}, which does "
                "not read this data. Add it to that one's files, or set data.agent_name_key=null."
            )
        if name == membership.name:
            del row[column]
            yield location, row
    if first_named and first_unnamed and len(readers) > 1:
        raise UserError(
            f"{first_unnamed}, column {column}: the row names no environment, unlike "
            f"{first_named}, so each would play it. Write one of {', '.join(readers)}."
        )


def _as_rows_if_named(parts: Iterable[Part], column: str) -> Iterator[Part]:
    for part in parts:
        if isinstance(part, Block) and column in (*part.origin.types, *part.origin.constants):
            yield from part.rows()
        else:
            yield part
