"""Declare settings and sections as dataclass fields.

The docstring below a setting is its description for users.
"""

import ast
import copy
import dataclasses
import inspect
import itertools
import sys
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from config.errors import UserError, suggestion


@dataclass(frozen=True)
class Setting:
    """The declaration of one config key: its type, default and bounds."""

    section: type
    """The dataclass of which the setting is a field."""
    name: str
    kind: Any
    """The field's type annotation."""
    default: Any
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    follows: str | None = None
    """The key whose value the loader gives to this setting, unless the user sets it."""

    @property
    def is_mapping(self) -> bool:
        """Whether the value is a dict in which the user may put any key."""
        return typing.get_origin(self.kind) is dict

    @property
    def entry_settings(self) -> dict[str, "Setting"]:
        """The settings of each entry, if the value maps names of the user's choice to sections."""
        entry = typing.get_args(self.kind)[1] if self.is_mapping else None
        return dict(settings_of(entry)) if dataclasses.is_dataclass(entry) else {}

    @property
    def description(self) -> str:
        """The field's docstring on one line, for --help, error messages and the reference page."""
        owner = next(
            base for base in self.section.__mro__ if self.name in inspect.get_annotations(base)
        )
        return _field_docstrings(owner.__module__)[owner.__name__, self.name]

    def validate(self, value: Any, key: str) -> Any:
        """Return `value` as this setting's type, or raise a `UserError` that names `key`."""
        # Importing pydantic takes 0.1 s, which --help and the processes that only unpickle settings
        # are spared.
        from config.schema.validation import convert

        try:
            if self.entry_settings:
                entries = convert(value, dict[str, Any], None).items()
                return {name: self._entry(entry, f"{key}.{name}") for name, entry in entries}
            return convert(value, self.kind, self.at_least, self.above, self.at_most)
        except ValueError as expected:
            raise UserError(
                f"{key} must be {expected}, not {value!r}. ({self.description})"
            ) from None

    def _entry(self, entry: Any, key: str) -> Any:
        """Return one entry of a mapping of sections as that section."""
        kind, settings = typing.get_args(self.kind)[1], self.entry_settings
        values = vars(entry) if isinstance(entry, kind) else entry or {}
        listed = ", ".join(settings)
        if not isinstance(values, dict):
            raise UserError(f"{key} is a section. Set keys inside it: {listed}.")
        for name in values.keys() - settings.keys():
            raise UserError(
                f"Unknown key {key}.{name}.{suggestion(name, settings)} It takes {listed}."
            )
        return kind(
            **{name: settings[name].validate(one, f"{key}.{name}") for name, one in values.items()}
        )


def setting(default: Any, **rules: Any) -> Any:
    """Declare a setting.

    `rules` are the bounds and `follows` of `Setting`; the bounds of a list apply to its items.
    """
    rules["default"] = default
    return dataclasses.field(
        default_factory=lambda: copy.deepcopy(default), metadata={"rules": rules}
    )


def section(kind: type, **changes: dict[str, Any]) -> Any:
    """Declare a nested section.

    `changes` overrides the default or rules of its settings, by name, for this use.
    """
    defaults = {name: rules["default"] for name, rules in changes.items() if "default" in rules}
    return dataclasses.field(
        default_factory=lambda: kind(**defaults), metadata={"changes": changes}
    )


def settings_of(kind: Any, changes: dict[str, Any] | None = None) -> Iterator[tuple[str, Setting]]:
    """Yield every setting in a section and its nested sections, with its dotted key."""
    for field in dataclasses.fields(kind):
        if "rules" in field.metadata:
            rules = field.metadata["rules"] | (changes or {}).get(field.name, {})
            yield field.name, Setting(kind, field.name, field.type, **rules)
        elif "changes" in field.metadata:
            for key, declared in settings_of(field.type, field.metadata["changes"]):
                yield f"{field.name}.{key}", declared


def field_values(kind: Any, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the fields of a section, with nested sections built, from values by dotted key."""
    fields = {}
    for field in dataclasses.fields(kind):
        key = prefix + field.name
        if "changes" in field.metadata:
            inner: Any = field.type
            fields[field.name] = inner(**field_values(inner, values, f"{key}."))
        else:
            fields[field.name] = values[key]
    return fields


@cache
def _field_docstrings(module: str) -> dict[tuple[str, str], str]:
    """Return a module's field docstrings by class and field name.

    Python keeps them only in the source.
    """
    docstrings = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            for pair in itertools.pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        docstrings[node.name, name] = " ".join(text.split())
    return docstrings
