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
from trainer.monitoring.episodes.reader import StoredEpisodes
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
            "runs": [{"name": name, "steps": _samples(run)} for name, run in runs.items()],
        },
        scripts=scripts,
        # The browser runs no script but these, and fetches nothing.
        script_hashes=[
            base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
            for script in scripts
        ],
    )


def _samples(run: History) -> list[dict[str, Any]]:
    stored = StoredEpisodes(run.folder)
    return [{"step": step, "groups": _groups(stored.read(step))} for step in stored.steps()]


def _groups(episodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    groups: dict[int, dict[str, Any]] = {}
    for one in sorted(episodes, key=lambda one: (one["reward"] is None, -(one["reward"] or 0))):
        group = {name: one[name] for name in ("group", "row", "data_source")}
        group |= {"prompt": one["input"], "ground_truth": one["gts"], "size": one["group_size"]}
        response = {
            name: one[name]
            for name in ("advantage", "tokens", "trained_tokens", "was_cut", "fields")
        }
        response |= {"text": one["output"], "score": one["reward"]}
        if one["failure"] or one["failure_kind"]:
            response["failure"] = {"kind": one["failure_kind"], "cause": one["failure"]}
        if one["exchanges"]:
            response["parts"] = [part for own in one["exchanges"] for part in _parts(own)]
        groups.setdefault(one["group"], group | {"responses": []})["responses"].append(response)
    return list(groups.values())


def _parts(exchange: dict[str, Any]) -> list[dict[str, str]]:
    given = [
        {"kind": "environment", "label": message["role"], "text": message["content"]}
        for message in exchange["messages"]
    ]
    reply = {"kind": "model", "label": "reply", "text": exchange["text"]}
    return [*given, reply] if reply["text"] else given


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
