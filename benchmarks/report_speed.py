"""How long the report of a long run takes to write, to serve and to open.

It needs Chromium and the dev extra.
"""

import argparse
import json
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.browser import open_browser, open_report
from trainer import report
from trainer.monitoring.metrics_file import append_line
from trainer.reporting.following import Follower
from trainer.reporting.server import ReportServer
from trainer.storage.group_log import GroupLog, LoggedGroup
from trainer.storage.run_folder import METRICS, RECORD
from trainer.storage.sample_files import read_sample, sample_files, write_sample

STEPS, SAMPLE_STRIDE = 10_000, 64
GROUPS, RESPONSES, ROWS = 64, 8, 20_000
KEPT_EPISODES, REPEATS = 128, 16


def lengthen(run: Path, folder: Path) -> None:
    """Repeat the run's last metrics with noise, and spread its episodes, made longer, over them."""
    shutil.copy(run / RECORD, folder)
    last = json.loads((run / METRICS).read_text().splitlines()[-1])["data"]
    log = GroupLog(folder)
    for step in range(1, STEPS + 1):
        noisy = {name: (value or 0) + random.random() for name, value in last.items()}
        append_line(folder / METRICS, step, noisy)
        groups = [
            LoggedGroup("", row, [random.random()] * RESPONSES, [1] * RESPONSES)
            for row in random.sample(range(ROWS), GROUPS)
        ]
        log.append(step, "train", groups)
    sampled = sorted(sample_files(run, "train"))
    for step in (1, *range(SAMPLE_STRIDE, STEPS, SAMPLE_STRIDE)):
        stored = read_sample(run, sampled[step * len(sampled) // STEPS], "train")
        episodes = [
            _longer(stored[place % len(stored)]) | {"group": place // RESPONSES}
            for place in range(KEPT_EPISODES)
        ]
        write_sample(folder, step, "train", episodes)


def _longer(episode: dict[str, Any]) -> dict[str, Any]:
    segments = [
        one | {name: one[name] * REPEATS for name in ("pieces", "log_probs", "trained")}
        for one in episode["segments"]
    ]
    return episode | {"output": episode["output"] * REPEATS, "segments": segments}


def time_opening(address: Path | str) -> None:
    for _ in range(3):
        with open_browser() as browser:
            start = time.perf_counter()
            page, _ = open_report(browser, address)
            page.screenshot()
            drawn = time.perf_counter() - start
            page.wait_for_selector("#changes table, body[data-shown]", timeout=120_000)
            listed = time.perf_counter() - start
            page.wait_for_selector("body[data-shown]", timeout=120_000)
            read = time.perf_counter() - start
            print(f"  curves after {drawn:.1f} s, phrases {listed:.1f} s, all steps {read:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run folder, such as the demo's")
    run = parser.parse_args().run
    with tempfile.TemporaryDirectory() as name:
        lengthen(run, folder := Path(name))
        start = time.perf_counter()
        report.main([name])
        megabytes = (folder / "report.html").stat().st_size / 1e6
        print(f"The file has {megabytes:.1f} MB, and took {time.perf_counter() - start:.1f} s.")
        time_opening(folder / "report.html")

        start = time.perf_counter()
        with ReportServer(Follower([folder]), 0) as server:
            print(f"The server took {time.perf_counter() - start:.1f} s to start.")
            threading.Thread(target=server.serve_forever, daemon=True).start()
            time_opening(server.url)
            server.shutdown()


if __name__ == "__main__":
    main()
