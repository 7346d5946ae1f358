"""Fill in the report's template.

Whatever a model or a user wrote reaches the page as text, never as markup.
"""

import base64
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from config.show import default_settings
from trainer.console.headlines import format_duration, format_number
from trainer.monitoring.history import History
from trainer.monitoring.page.charts import Runs, all_metrics, breakdowns, colours, curves
from trainer.monitoring.warning_log import read_warnings

FOLDER = Path(__file__).parent
# Starting Plotly takes most of the page's load time. This hint makes Chromium compile it in one
# pass.
COMPILE_AT_ONCE = "//# allFunctionsCalledOnLoad\n"


def render_page(histories: list[History]) -> str:
    """Return the report of these runs as one self-contained HTML page."""
    common = os.path.commonpath([history.folder.parent for history in histories])
    runs = {str(history.folder.relative_to(common)): history for history in histories}
    scripts = [COMPILE_AT_ONCE + get_plotlyjs(), (FOLDER / "page.js").read_text(encoding="utf-8")]
    templates = Environment(
        loader=FileSystemLoader(FOLDER),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    templates.filters |= {"duration": format_duration, "number": format_number}
    return templates.get_template("page.html").render(
        runs=runs,
        colours=colours(runs),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        differences=_differences(runs),
        warnings={
            name: entries for name, run in runs.items() if (entries := read_warnings(run.folder))
        },
        data={
            "curves": curves(runs),
            "metrics": all_metrics(runs),
            "breakdowns": breakdowns(runs),
            "runs": [{"name": name, "steps": run.samples()} for name, run in runs.items()],
        },
        scripts=scripts,
        # The browser runs no script but these, and fetches nothing.
        script_hashes=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
            for script in scripts
        ],
    )


def _differences(runs: Runs) -> dict[str, list[str]]:
    """Return each run's value for the keys on which the runs differ.

    A single run is compared with the defaults.
    """
    columns: list[dict[str, Any]] = [run.settings for run in runs.values()]
    if len(columns) == 1:
        columns.append(default_settings(columns[0]))
    keys = dict.fromkeys(
        key for column in columns for key in column if key != "trainer.default_local_dir"
    )
    values = {
        key: [json.dumps(column.get(key), ensure_ascii=False) for column in columns] for key in keys
    }
    return {key: row for key, row in values.items() if len(set(row)) > 1}
