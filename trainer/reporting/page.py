"""Fill in the report's templates.

Whatever a model or a user wrote reaches the page as text, never as markup.
"""

import base64
import hashlib
import time
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from trainer.console.headlines import format_duration, format_number
from trainer.monitoring.warning_log import read_warnings
from trainer.reporting.breakdowns import breakdowns
from trainer.reporting.contents import Contents
from trainer.reporting.embedding import embedded_parts

FOLDER = Path(__file__).parent
SCRIPTS = (
    *("dom", "view", "source", "scales", "chart", "pointer", "rises", "search"),
    *("transcript", "groups", "curves", "changes", "episodes", "prompts", "main"),
)
TEMPLATES = Environment(
    loader=FileSystemLoader([FOLDER / "templates", FOLDER / "static"]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
TEMPLATES.filters |= {"duration": format_duration, "number": format_number}


def render_page(contents: Contents, is_served: bool = False) -> str:
    """Return the report as one HTML page, which holds its data unless a server has it."""
    script = '"use strict";\n' + _joined(*SCRIPTS)
    return TEMPLATES.get_template("page.html").render(
        comparison=contents.comparison,
        sections=render_sections(contents),
        is_served=is_served,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        parts={} if is_served else embedded_parts(contents),
        worker='"use strict";\n' + _joined("dom", "rises", "phrases", "worker"),
        script=script,
        # The browser runs no script but this one and its worker.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render_sections(contents: Contents) -> dict[str, str]:
    """Return the HTML that needs no script, by id. A served page replaces it at each new step."""
    runs = contents.comparison.runs
    warnings = {name: read_warnings(run.folder) for name, run in runs.items()}
    sections: Any = TEMPLATES.get_template("sections.html").module
    return {
        "runs": sections.runs_table(runs, contents.charts.colours(), contents.comparison.band),
        "costs": sections.costs(runs, breakdowns(runs)),
        "comparison": contents.comparison.section(),
        "warnings": sections.warning_list(warnings),
        "warning-count": str(sum(map(len, warnings.values()))),
    }


def _joined(*scripts: str) -> str:
    return "\n".join((FOLDER / "static" / f"{name}.js").read_text("utf-8") for name in scripts)
