"""Print docs/configuration.md from the schema. `make docs` writes it, and a test holds it against this."""

import re
from collections import defaultdict
from collections.abc import Iterator

from config.compat.older_names import OLDER_NAMES
from config.compat.sft_names import DEFAULTS, RL_ONLY, SFT_NAMES, sft_name
from config.key_patterns import matches
from config.schema import SETTINGS
from config.schema.fields import Setting, describe
from config.show import default_of

INTRODUCTION = """# Configuration

<!-- `make docs` writes this page from config/schema. -->

Give a setting as `section.key=value`, or in a YAML file named with `--config-path` and `--config-name`. `--cfg job`
prints the result. A default of the form `${key}` follows that key. [Migrating](migrating.md) says what becomes of
verl's other keys.
"""


def page() -> Iterator[str]:
    yield INTRODUCTION
    sections: dict[str, list[list[str]]] = defaultdict(list)
    for key, declared in SETTINGS.items():
        section, _, name = key.rpartition(".")
        sections[section].append(
            [f"`{name}`", f"`{default_of(declared)}`", _values(declared), _as_text(declared.meaning)]
        )
    for section, rows in sections.items():
        yield from _table(f"`{section}`", ["Key", "Default", "Values", "Meaning"], rows)
    for title, names in (("Older names", OLDER_NAMES), ("SFT's names", SFT_NAMES)):
        yield from _table(
            title, ["Name, with all below it", "Stands for"], [[f"`{a}`", f"`{b}`"] for a, b in names.items()]
        )
    own = [
        [f"`{sft_name(key)}`", f"`{str(value).lower()}`"]
        for key, value in DEFAULTS.items()
        if not matches(key, RL_ONLY)
    ]
    yield from _table("SFT's defaults", ["Key", "Default"], own)


def _table(title: str, columns: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield f"## {title}\n"
    for cells in (columns, ["---"] * len(columns), *rows):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _values(declared: Setting) -> str:
    bounds = {"at least": declared.at_least, "above": declared.above, "at most": declared.at_most}
    return ", ".join(
        [describe(declared.kind), *(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)]
    )


def _as_text(meaning: str) -> str:
    return re.sub(r"[<>|*]", r"\\\g<0>", meaning)


if __name__ == "__main__":
    print(*page(), sep="\n", end="")
