"""Undo what Parquet and Arrow do to tool calls and tool schemas that are stored as structs.

All structs of a column share one type. So each gets a null for the fields of the others, its fields
take the order that the file has, and 3 becomes 3.0 if another has 2.5. The row's own schemas say
how most of this was written. Where they do not, the form is chosen that is valid either way.
"""

from typing import Any

from config.log import warn_once
from trainer.data.column_types import OTHER, ColumnType
from trainer.data.rows import Row, TypedRow, structured

CALL_FIELDS = frozenset({"tool_calls", "function_call"})
VALUE_KEYWORDS = (
    "default",
    "const",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
)
VALUE_LIST_KEYWORDS = ("enum", "examples")
Schema = dict[str, Any]


class ToolStructs:
    """A repair of the rows of one run. It warns once if a row leaves room for doubt."""

    def __init__(self, message_columns: list[str], tools_column: str | None) -> None:
        self._message_columns, self._tools_column = message_columns, tools_column
        self._is_uncertain = False

    def as_written(self, location: str, row: Row) -> Row:
        """Return the row with its tools and its calls as they were before they became structs."""
        if not isinstance(row, TypedRow):
            return row
        repaired, tools = TypedRow(row, row.types), None
        if (column := self._tools_column) and column in row:
            repaired[column] = self._schema(row[column], row.types.get(column, OTHER))
            tools = structured(repaired[column], column)
        for column in row.keys() & self._message_columns:
            kind = row.types.get(column, OTHER)
            if kind.field_names & CALL_FIELDS:
                repaired[column] = self._messages(row[column], kind, _parameters_by_tool(tools))
        if self._is_uncertain:
            warn_once(
                "tool structs",
                "warning: %s: tool calls or schemas are stored as structs, which do not keep the "
                "order of their keys, 3 apart from 3.0, or null apart from absent. They are "
                "rebuilt from the row's schemas, and may differ from what was written in those "
                "respects. To be exact, store them as JSON text.",
                location,
            )
        return repaired

    def _messages(self, value: Any, kind: ColumnType, parameters: dict[str, Schema]) -> Any:
        """Repair the calls at any depth of a value."""
        if not kind.children:
            return value
        if isinstance(value, list):
            return [self._messages(item, kind.child(), parameters) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {}
        for name, item in value.items():
            if name == "arguments":
                declared = parameters.get(str(value.get("name")), {})
                fields[name] = self._value(item, kind.child(name), declared)
            elif item is not None:
                fields[name] = self._messages(item, kind.child(name), parameters)
        return fields

    def _value(self, value: Any, kind: ColumnType, declared: Schema) -> Any:
        """Repair a value that the JSON schema `declared` describes, which may be empty."""
        if kind.kind == "float" and value is not None and value.is_integer():
            types = _types(declared)
            self._is_uncertain |= not types & {"integer", "int"}
            return value if types & {"number", "float"} else int(value)
        if not kind.children or value is None:
            return value
        if isinstance(value, list):
            return [self._value(item, kind.child(), _part(declared, "items")) for item in value]
        properties = _part(declared, "properties")
        fields = {
            name: self._value(item, kind.child(name), _part(properties, name))
            for name, item in value.items()
            if item is not None or self._is_meant_null(name, kind, declared)
        }
        return self._in_order(fields, list(properties)) if len(fields) < len(value) else fields

    def _is_meant_null(self, name: str, kind: ColumnType, declared: Schema) -> bool:
        properties = _part(declared, "properties")
        if kind.kind != "struct":
            return True
        if name in _required(declared):
            return "null" in _types(_part(properties, name))
        # A field that is null throughout the file was written as null, though maybe in another row.
        may_be_meant = kind.child(name).kind == "null" and (not properties or name in properties)
        self._is_uncertain |= may_be_meant
        return may_be_meant

    def _schema(self, node: Any, kind: ColumnType, is_required: bool = False) -> Any:
        """Repair a list of tools, a tool, or a JSON schema within one."""
        if not kind.children or node is None:
            return node
        if isinstance(node, list):
            return [self._schema(item, kind.child()) for item in node]
        fields: dict[str, Any] = {}
        for name, item in node.items():
            child = kind.child(name)
            if item is None:
                if kind.kind != "struct" or self._is_meant_keyword(name, child, node, is_required):
                    fields[name] = None
            elif name == "properties" and isinstance(item, dict) and child.children:
                fields[name] = self._properties(item, child, _required(node))
            elif name in VALUE_KEYWORDS:
                fields[name] = self._value(item, child, node)
            elif name in VALUE_LIST_KEYWORDS:
                fields[name] = self._value(item, child, {"items": node})
            else:
                fields[name] = self._schema(item, child)
        return fields

    def _is_meant_keyword(
        self, name: str, kind: ColumnType, node: Schema, is_required: bool
    ) -> bool:
        if kind.kind != "null":
            return False
        self._is_uncertain = True
        types = _types(node)
        return name != "default" or (not is_required and (not types or "null" in types))

    def _properties(self, stored: Schema, kind: ColumnType, required: list[str]) -> Schema:
        own = {
            name: self._schema(item, kind.child(name), name in required)
            for name, item in stored.items()
            if item is not None
        }
        # A list keeps its order, and a function's required parameters come first.
        return self._in_order(own, required) if len(own) < len(stored) else own

    def _in_order(self, fields: dict[str, Any], first: list[str]) -> dict[str, Any]:
        """Order the fields of a struct that has been merged with others."""
        self._is_uncertain |= len(fields) > 1
        return {name: fields[name] for name in first if name in fields} | fields


def _parameters_by_tool(tools: Any) -> dict[str, Schema]:
    listed = tools if isinstance(tools, list) else []
    functions = (_part(tool, "function") or tool for tool in listed if isinstance(tool, dict))
    return {str(function.get("name")): _part(function, "parameters") for function in functions}


def _part(schema: Schema, name: str) -> Schema:
    part = schema.get(name)
    return part if isinstance(part, dict) else {}


def _required(schema: Schema) -> list[str]:
    names = schema.get("required")
    return list(map(str, names)) if isinstance(names, list) else []


def _types(schema: Schema) -> set[str]:
    """Return the types that a JSON schema allows."""
    named = schema.get("type") or []
    types = set(map(str, named if isinstance(named, list) else [named]))
    for options in (schema.get("anyOf"), schema.get("oneOf")):
        if isinstance(options, list):
            types.update(*(_types(option) for option in options if isinstance(option, dict)))
    return types | {"null"} if schema.get("nullable") is True else types
