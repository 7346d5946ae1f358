"""Write, serve and read reports."""

import html
import json
import re
import threading
from contextlib import contextmanager

from trainer.reporting.following import Follower
from trainer.reporting.server import ReportServer


def step_metrics(reward, **others):
    timings = {"timing_s/step": 10, "timing_s/gen": 6, "timing_s/update_actor": 3}
    tokens = {f"update_tokens/{fate}": 25 for fate in ("computed", "shared", "skipped", "padding")}
    curves = {"response_length/mean": 0.5, "actor/ppo_kl": 0.5, "perf/total_num_tokens": 100}
    return {"critic/score/mean": reward} | curves | timings | tokens | others


def parts_in(file):
    """Return the data that a report's file holds, by key."""
    page = file.read_text(encoding="utf-8")
    found = re.findall(r'data-part="(.*?)">(.*?)</script>', page)
    return {tuple(json.loads(html.unescape(key))): json.loads(data) for key, data in found}


def curves_in(file):
    return {chart["title"]: chart["lines"] for chart in parts_in(file)["overview",]["curves"]}


@contextmanager
def served(*folders):
    with ReportServer(Follower(list(folders)), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
