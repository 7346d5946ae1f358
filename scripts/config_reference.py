"""Print docs/configuration.md from the schema.

`make docs` writes the page, and a test checks that it is current.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from config.compat.older_names import OLDER_NAMES
from config.compat.sft_names import DEFAULTS, RL_ONLY, SFT_NAMES, sft_name
from config.key_patterns import matches
from config.schema import SETTINGS
from config.schema.fields import Setting
from config.schema.validation import describe
from config.show import default_of

INTRODUCTION = """# Configuration

<!-- `make docs` writes this page from config/schema. -->

This page lists every setting. Key names are verl's, and [Migrating](migrating.md) covers verl's \
other keys.
Set a key on the command line, or in a YAML file that you name with `--config-path` and \
`--config-name`:

```sh
python -m trainer.main_ppo --config-name demo actor_rollout_ref.rollout.n=4 --cfg job
```

`--cfg job` prints the resulting settings instead of training. A key's full name is its section's \
heading plus
the name in the table. A default of the form `${key}` takes the value of that key.
"""


def page() -> Iterator[str]:
    """Yield the page's Markdown, to be joined with newlines."""
    yield INTRODUCTION
    sections: dict[str, list[list[str]]] = defaultdict(list)
    for key, declared in SETTINGS.items():
        section, _, name = key.rpartition(".")
        # Markdown would interpret these.
        description = re.sub(r"[<>|*]", r"\\\g<0>", declared.description)
        sections[section].append(
            [f"`{name}`", f"`{default_of(declared)}`", _values(declared), description]
        )
    for section, rows in sections.items():
        yield from _table(
            f"`{section}`" if section else "Top level",
            ["Key", "Default", "Values", "Description"],
            rows,
        )
    for title, names in (("Older names", OLDER_NAMES), ("SFT's names", SFT_NAMES)):
        rows = [[f"`{alias}`", f"`{key}`"] for alias, key in names.items()]
        yield from _table(title, ["Key or section", "Is read as"], rows)
    sft_defaults = {
        sft_name(key): value for key, value in DEFAULTS.items() if not matches(key, RL_ONLY)
    }
    rows = [[f"`{key}`", f"`{str(value).lower()}`"] for key, value in sft_defaults.items()]
    yield from _table("SFT's defaults", ["Key", "Default"], rows)


def _table(title: str, columns: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield f"## {title}\n"
    for cells in (columns, ["---"] * len(columns), *rows):
        yield f"| {' | '.join(cells)} |"
    yield ""


def _values(declared: Setting) -> str:
    bounds = {"at least": declared.at_least, "above": declared.above, "at most": declared.at_most}
    limits = [f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None]
    return ", ".join([describe(declared.kind), *limits])


if __name__ == "__main__":
    print(*page(), sep="\n", end="")
