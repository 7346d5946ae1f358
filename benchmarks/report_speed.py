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
from trainer.storage.run_folder import METRICS, RECORD
from trainer.storage.sample_files import read_sample, write_sample


def lengthened(run: Path, steps: int, folder: Path) -> None:
    """The run's last step over and over with noise, and samples of many steps."""
    shutil.copy(run / RECORD, folder)
    last = json.loads((run / METRICS).read_text().splitlines()[-1])["data"]
    with (folder / METRICS).open("w") as lines:
        for step in range(1, steps + 1):
            data = {name: (value or 0) + random.random() for name, value in last.items()}
            print(json.dumps({"step": step, "data": data}), file=lines)
    episodes = read_sample(run, 1, "train")
    for step in range(1, steps + 1, steps // 64):
        write_sample(folder, step, "train", episodes)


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
