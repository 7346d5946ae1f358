"""Fill the report's template. Whatever a model or a user wrote reaches the page as text."""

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
from trainer.console.headlines import duration, figure
from trainer.monitoring.history import History
from trainer.monitoring.page.charts import Runs, breakdowns, colours, curves
from trainer.monitoring.warning_log import read_warnings

FOLDER = Path(__file__).parent
# Starting Plotly is most of the time to open. Told this, Chromium compiles it in one pass.
COMPILE_AT_ONCE = "//# allFunctionsCalledOnLoad\n"


def page_of(histories: list[History]) -> str:
    common = os.path.commonpath([history.folder.parent for history in histories])
    runs = {str(history.folder.relative_to(common)): history for history in histories}
    scripts = [COMPILE_AT_ONCE + get_plotlyjs(), (FOLDER / "page.js").read_text(encoding="utf-8")]
    templates = Environment(
        loader=FileSystemLoader(FOLDER), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    templates.filters |= {"duration": duration, "figure": figure}
    return templates.get_template("page.html").render(
        runs=runs,
        colours=colours(runs),
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        differences=_differences(runs),
        warnings={name: own for name, run in runs.items() if (own := read_warnings(run.folder))},
        data={
            "curves": curves(runs),
            "breakdowns": breakdowns(runs),
            "runs": [{"name": name, "steps": run.samples()} for name, run in runs.items()],
        },
        scripts=scripts,
        # The browser runs no script but these, and fetches nothing.
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _differences(runs: Runs) -> dict[str, list[str]]:
    """By key, each run's value. A single run is held against the defaults."""
    sides: list[dict[str, Any]] = [run.settings for run in runs.values()]
    sides += [default_settings(sides[0])] * (len(sides) == 1)
    keys = dict.fromkeys(key for side in sides for key in side if key != "trainer.default_local_dir")
    values = {key: [json.dumps(side.get(key), ensure_ascii=False) for side in sides] for key in keys}
    return {key: own for key, own in values.items() if len(set(own)) > 1}
