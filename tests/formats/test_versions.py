"""Every version of a stored format has a fixture. README.md says how to add one."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest

from trainer.storage.frames import frames_in
from trainer.storage.upgrade import STEPS, current_format

FILES = {
    "checkpoint": "global_step_*/checkpoint.json",
    "episodes": "episodes/*.npz",
    "samples": "samples/*.json*",
    "groups": "groups.bin",
    "run": "run.json",
    "warnings": "warnings.json",
    "never_solved": "never_solved.json",
    "policy": "tandem_policy.json",
    "evaluation": "results.json",
    "provenance": "provenance.json",
}


def version_of(file):
    if file.suffix == ".gz":
        return json.loads(gzip.decompress(file.read_bytes()))["format"]
    if file.suffix == ".bin":
        with file.open("rb") as frames:
            return json.loads(next(frames_in(frames)).header)["format"]
    if file.suffix == ".json":
        return json.loads(file.read_bytes())["format"]
    with np.load(file) as archive:
        return json.loads(archive["record"].item())["format"]


@pytest.mark.parametrize("kind", [kind for kind in STEPS if kind in FILES or STEPS[kind]])
def test_each_version_has_a_fixture_and_each_fixture_its_steps(kind):
    files = Path(__file__).parent.glob(f"*_[0-9]*/*/{FILES[kind]}")
    assert set(map(version_of, files)) == set(range(1, current_format(kind) + 1))
