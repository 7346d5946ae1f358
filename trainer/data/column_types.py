"""Describe the types of a Parquet or Arrow file's columns, and decode those that hold JSON."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import pyarrow as pa


@dataclass(frozen=True)
class ColumnType:
    """What matters of an Arrow type once its values are Python's. Arrow's own are slow to walk."""

    kind: Literal["struct", "items", "float", "null", "json", "other"] = "other"
    """A list and a map both have items."""
    children: dict[str, "ColumnType"] = field(default_factory=dict)
    """The type of each field, or under an empty name that of the items."""

    @staticmethod
    def of(arrow: pa.DataType) -> "ColumnType":
        if pa.types.is_struct(arrow):
            return ColumnType("struct", {one.name: ColumnType.of(one.type) for one in arrow})
        if pa.types.is_map(arrow):
            return ColumnType("items", {"": ColumnType.of(arrow.item_type)})
        if pa.types.is_nested(arrow) and hasattr(arrow, "value_type"):
            return ColumnType("items", {"": ColumnType.of(arrow.value_type)})
        if isinstance(arrow, pa.JsonType):
            return ColumnType("json")
        if pa.types.is_floating(arrow):
            return ColumnType("float")
        return ColumnType("null" if pa.types.is_null(arrow) else "other")

    def child(self, name: str = "") -> "ColumnType":
        """Return the type of a struct's field, or of any item of a list or a map."""
        return self.children.get(name if self.kind == "struct" else "", OTHER)

    @cached_property
    def has_json(self) -> bool:
        return self.kind == "json" or any(child.has_json for child in self.children.values())

    @cached_property
    def field_names(self) -> frozenset[str]:
        """The names of its fields at any depth."""
        return frozenset(self.children).union(*(one.field_names for one in self.children.values()))

    def decoded(self, value: Any) -> Any:
        """Return a value of this type with its JSON parsed, as the library `datasets` does."""
        if value is None or not self.has_json:
            return value
        if self.kind == "json":
            return json.loads(value)
        if isinstance(value, dict):
            return {name: self.child(name).decoded(item) for name, item in value.items()}
        return list(map(self.child().decoded, value))


OTHER = ColumnType()


def column_types(schema: pa.Schema) -> dict[str, ColumnType]:
    return {column.name: ColumnType.of(column.type) for column in schema}
