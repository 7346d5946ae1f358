"""Write the table in docs/models.md from the JUnit results of `tests/zoo`.

`make model-table` runs both.
"""

import re
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
COLUMNS = {
    "gradient": "Gradient error",
    "vllm": "Gap to vLLM: synced / loaded",
    "stop_ids": "Stop ids",
    "sft_masks": "SFT masks",
    "tool_calls": "Tool format",
    "lora": "LoRA",
    "export": "Export",
    "images": "Images",
}


def results(file: Path) -> dict[str, dict[str, str]]:
    """Return the cell of each test, by the title of its family."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for case in ElementTree.parse(file).iter("testcase"):
        recorded = {entry.attrib["name"]: entry.attrib["value"] for entry in case.iter("property")}
        outcomes = {child.tag for child in case}
        if "family" in recorded and (name := re.match(r"test_(\w+)", case.attrib["name"])):
            cell = "no" if "skipped" in outcomes else recorded.get("figure", "yes")
            cells[recorded["family"]][name[1]] = (
                "**fails**" if outcomes & {"failure", "error"} else cell
            )
    return cells


def table(cells: dict[str, dict[str, str]]) -> str:
    rows = [["Family", *COLUMNS.values()], ["---"] * (len(COLUMNS) + 1)]
    rows += [
        [family, *(cells[family].get(test, "not run") for test in COLUMNS)]
        for family in sorted(cells, key=str.lower)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main() -> None:
    written = table(results(Path(sys.argv[1])))
    PAGE.write_text(
        re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)*", lambda _: written, PAGE.read_text(), count=1)
    )


if __name__ == "__main__":
    main()
