"""The demo on the real model, which is downloaded if it is not cached."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.launches import ROOT


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_accuracy_rises_by_30_points(tmp_path):
    options = ["trainer.total_training_steps=15", "trainer.test_freq=15", "trainer.default_local_dir=run"]
    environment = os.environ | {"PYTHON": sys.executable}
    subprocess.run([ROOT / "examples" / "demo" / "run.sh", *options], cwd=tmp_path, env=environment, check=True)
    first, *_, last = (
        json.loads(line)["data"] for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()
    )
    assert last["val-core/arithmetic/acc/mean@1"] > first["val-core/arithmetic/acc/mean@1"] + 0.3
