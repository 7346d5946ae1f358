"""How long the report of a long run takes to write and to open.

It needs Chromium and the dev extra.
"""

import argparse
import json
import random
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.browser import open_browser, open_report
from trainer import report
from trainer.monitoring.samples import LONGEST_TEXT, is_kept
from trainer.storage.run_folder import METRICS, RECORD
from trainer.storage.upgrade import record_text


def lengthened(run: Path, steps: int, folder: Path) -> None:
    """The run's last step over and over with noise, and samples of the greatest size."""
    shutil.copy(run / RECORD, folder)
    last = json.loads((run / METRICS).read_text().splitlines()[-1])["data"]
    with (folder / METRICS).open("w") as lines:
        for step in range(1, steps + 1):
            data = {name: (value or 0) + random.random() for name, value in last.items()}
            print(json.dumps({"step": step, "data": data}), file=lines)
    groups = json.loads(next(run.glob("samples/*.json")).read_text())["groups"]
    for response in (response for group in groups for response in group["responses"]):
        response["text"] = "word " * (LONGEST_TEXT // 5)
    (folder / "samples").mkdir()
    for step in (step for step in range(1, steps + 1) if is_kept(step, steps)):
        (folder / "samples" / f"step_{step}.json").write_text(
            record_text("samples", {"step": step, "groups": groups})
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder, such as the demo's")
    run = parser.parse_args().run
    with tempfile.TemporaryDirectory() as name:
        lengthened(run, 10_000, folder := Path(name))
        start = time.perf_counter()
        report.main([name])
        print(
            f"{(folder / 'report.html').stat().st_size / 1e6:.1f} MB, written in "
            f"{time.perf_counter() - start:.1f} s"
        )
        for _ in range(3):
            with open_browser() as browser:
                start = time.perf_counter()
                open_report(browser, folder / "report.html")[0].screenshot()
                print(f"opened and drawn in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
