"""Write each value of an Arrow column as `as_json` would, without a Python object for each."""

from json.encoder import encode_basestring_ascii

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rollout.batch import Array
from trainer.data.blocks import python_values
from trainer.data.identity import as_json

# The backslash comes first, since the other escapes bring new ones.
COMMON_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n"}
Pieces = list[pa.Array | str]
"""Parts that give each row's text. Joining them copies all text, so it is left to the end."""


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def fields_of(structs: pa.StructArray) -> dict[str, pa.Array]:
    """Return each field as a column, which is null where the struct is."""
    return dict(zip(structs.type.names, structs.flatten(), strict=True))


def offsets_of(lists: pa.Array) -> Array:
    """Return where each list starts among `lists.flatten()`, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(pc.list_value_length(lists).fill_null(0).to_numpy())])


def joined(pieces: Pieces) -> pa.Array:
    """Return the text of each row. At least one piece must be a column."""
    merged: Pieces = []
    for piece in pieces:
        if merged and isinstance(piece, str) and isinstance(merged[-1], str):
            merged[-1] += piece
        else:
            merged.append(piece)
    return pc.binary_join_element_wise(*merged, "")


def joined_lists(texts: pa.Array, offsets: Array, separator: str) -> pa.Array:
    """Join the texts between each offset and the next."""
    if (np.diff(offsets) == 1).all():
        return texts
    return pc.binary_join(pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), texts), separator)


def json_of(column: pa.Array) -> Pieces:
    """Return the JSON of each value of a column that is `readable`."""
    kind = column.type
    if is_text(kind):
        pieces = ['"', _escaped(column.cast(pa.string())), '"']
    elif pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        pieces = [column.cast(pa.string())]
    elif pa.types.is_struct(kind):
        pieces = json_object(fields_of(column))
    elif is_list(kind):
        pieces = json_lists(json_of(column.flatten()), offsets_of(column))
    else:
        return [pa.array(list(map(as_json, python_values(column))), pa.string())]
    return [pc.if_else(column.is_valid(), joined(pieces), "null")] if column.null_count else pieces


def json_object(fields: dict[str, pa.Array]) -> Pieces:
    """Return the JSON of the dicts whose values these columns hold."""
    pieces: Pieces = ["{"]
    for index, (name, column) in enumerate(fields.items()):
        pieces += [", " if index else "", f"{as_json(name)}: ", *json_of(column)]
    return [*pieces, "}"]


def json_lists(items: Pieces, offsets: Array) -> Pieces:
    """Return the JSON of the lists that hold the items between each offset and the next."""
    if (np.diff(offsets) == 1).all():
        return ["[", *items, "]"]
    return ["[", joined_lists(joined(items), offsets, ", "), "]"]


def _escaped(texts: pa.Array) -> pa.Array:
    # A search of the whole buffer is far faster than a replacement that finds nothing.
    escaped, content = texts, bytes(texts.buffers()[2] or b"")
    for character, escape in COMMON_ESCAPES.items():
        if character.encode() in content:
            escaped = pc.replace_substring(escaped, character, escape)
    codes = np.frombuffer(escaped.buffers()[2] or b"", np.uint8)
    if not len(codes) or (codes.min() >= ord(" ") and codes.max() <= ord("~")):
        return escaped
    is_unusual = pc.invert(pc.ascii_is_printable(escaped)).fill_null(False)
    unusual = [encode_basestring_ascii(text)[1:-1] for text in texts.filter(is_unusual).to_pylist()]
    return pc.replace_with_mask(escaped, is_unusual, pa.array(unusual, pa.string()))
