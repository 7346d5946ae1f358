"""The warnings that a run keeps for its report."""

import json
import logging

import pytest

from config.errors import RunError
from tests.support.runs import write_run
from trainer.monitoring.warning_log import WarningLog, read_warnings


def test_warnings_outlast_a_resume_and_are_bounded(tmp_path):
    folder, log = write_run(tmp_path, {}), logging.getLogger("tandem")
    with pytest.raises(RunError), WarningLog(["unused"]) as warnings:
        log.warning("early, at https://me:hunter2@judge.invalid")
        warnings.write_to(folder, is_continued=False)
        folder.logged_step = 3
        raise RunError("lost")
    with WarningLog(["unused"]) as warnings:
        warnings.write_to(folder, is_continued=True)
        for number in range(300):
            log.warning("number %d", number)
    kept = read_warnings(tmp_path)
    assert [tuple(entry.values()) for entry in kept[:3]] == [
        (0, "note: unused"),
        (0, "early, at https://<hidden>@judge.invalid"),
        (3, "error: lost"),
    ]
    assert (len(kept), kept[-1]["text"]) == (200, "number 299")
    assert json.loads((tmp_path / "warnings.json").read_text())["format"] == 1
