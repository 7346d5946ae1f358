"""The log of every group, through kills, full disks and rewinds."""

import math

import numpy as np
import pytest

from tests.support.runs import write_run
from tests.trainer.monitoring.test_shared_outputs import files_limited_to
from trainer.storage.group_log import GroupLog, LoggedGroup


def group(row, score=1.0, **fields):
    return LoggedGroup("sums", row, [score, 0], [7, 70_000], **fields)


def steps_in(folder):
    return GroupLog(folder).table()["step"].to_pylist()


def test_what_is_logged_comes_back(tmp_path):
    log = GroupLog(tmp_path)
    unscored = LoggedGroup("code", 5, [math.nan], [0], "stale")
    log.append(1, "train", [group(5, prompt="Five?"), unscored, group(2, math.nan)])
    log.append(1, "validation", [group(5, 0.25, prompt="Held out?")])
    log.append(1, "validation", [group(5, 0.5)])
    log.append(2, "train", [group(5), group(5, prompt="Other data?", data="b")])
    table = GroupLog(tmp_path).table().to_pydict()
    assert table["environment"] == ["sums", "code", "sums", "sums", "sums", "sums"]
    assert table["dropped"] == [None, "stale", None, None, None, None]
    np.testing.assert_equal(table["mean_score"], [0.5, math.nan, 0, 0.25, 0.5, 0.5])
    assert (table["scores"][3], table["lengths"][:2]) == ([0.5, 0], [[7, 70_000], [0]])
    texts = log.prompts(table["prompt_id"])
    expected = ["Five?", None, None, "Held out?", "Five?", "Other data?"]
    assert list(map(texts.get, table["prompt_id"])) == expected
    assert log.table("train", [2], False)["prompt_id"].to_pylist() == table["prompt_id"][4:]
    found = [GroupLog(tmp_path).has_prompt("train", group(row)) for row in (2, 5, 6)]
    assert found == [False, True, False]


def test_a_kill_at_any_byte_leaves_whole_steps_and_a_resume_goes_on(tmp_path):
    folder, log = write_run(tmp_path, {}), GroupLog(tmp_path)
    log.append(1, "train", [group(1)])
    first = log.path.stat().st_size
    log.append(2, "train", [group(2, prompt="Two?")])
    whole = log.path.read_bytes()
    for size in range(first, len(whole)):
        log.path.write_bytes(whole[:size])
        assert steps_in(tmp_path) == [1]
    folder.rewind(2, "run0")
    GroupLog(tmp_path).append(3, "train", [group(3)])
    assert steps_in(tmp_path) == [1, 3]
    log.path.write_bytes(whole[: first - 45] + bytes(45) + whole[first:])  # As after a power cut.
    assert steps_in(tmp_path) == [2]


def test_a_rewind_sets_later_steps_aside_with_their_prompts(tmp_path):
    folder, log = write_run(tmp_path, {}), GroupLog(tmp_path)
    for step in (1, 2, 3):
        log.append(step, "train", [group(step, prompt="?")])
    folder.rewind(1, "run0")
    assert (steps_in(tmp_path), steps_in(tmp_path / "attempt_1")) == ([1], [2, 3])
    assert not GroupLog(tmp_path).has_prompt("train", group(2))
    folder.rewind(None, "run1")
    assert (steps_in(tmp_path), steps_in(tmp_path / "attempt_2")) == ([], [1])


def test_the_steps_of_a_full_disk_are_written_later(tmp_path):
    log = GroupLog(tmp_path)
    log.append(1, "train", [group(1)])
    with files_limited_to(log.path.stat().st_size + 20), pytest.raises(OSError):
        log.append(2, "train", [group(2)])
    log.append(3, "train", [group(3)])
    assert steps_in(tmp_path) == [1, 2, 3]
