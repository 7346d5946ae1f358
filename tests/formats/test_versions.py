"""Every version of a stored format has a fixture. README.md says how to add one."""

import json
from pathlib import Path

import numpy as np
import pytest

from trainer.storage.upgrade import STEPS, current_format

FILES = {
    "checkpoint": "global_step_*/checkpoint.json",
    "episodes": "episodes/*.npz",
    "samples": "samples/*.json",
    "run": "run.json",
    "warnings": "warnings.json",
    "never_solved": "never_solved.json",
    "policy": "tandem_policy.json",
}


def version_of(file):
    if file.suffix == ".json":
        return json.loads(file.read_bytes())["format"]
    with np.load(file) as archive:
        return json.loads(archive["record"].item())["format"]


@pytest.mark.parametrize("kind", [kind for kind in STEPS if kind in FILES or STEPS[kind]])
def test_each_version_has_a_fixture_and_each_fixture_its_steps(kind):
    fixtures = "policies_*" if kind == "policy" else "format_*"
    files = Path(__file__).parent.glob(f"{fixtures}/*/{FILES[kind]}")
    assert set(map(version_of, files)) == set(range(1, current_format(kind) + 1))
