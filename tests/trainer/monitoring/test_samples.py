"""What a run keeps for its report."""

import json
import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from config.errors import RunError
from tests.support.launches import config_with
from tests.support.runs import Prompts, scored, write_run
from trainer.monitoring.history import History
from trainer.monitoring.recorder import Recorder
from trainer.monitoring.samples import is_kept, keep_samples, sampled_groups
from trainer.monitoring.warning_log import WarningLog, read_warnings
from trainer.storage.run_folder import step_files


@given(st.integers(1, 20_000))
def test_the_kept_steps_are_few_and_spread_over_the_whole_run(latest):
    kept = [step for step in range(1, latest + 1) if is_kept(step, latest)]
    assert min(latest, 32) <= len(kept) <= 69
    assert (kept[0], kept[-1]) == (1, latest)
    assert np.diff([0, *kept]).max() <= max(1, latest / 31)
    assert all(is_kept(step, latest - 1) for step in kept[:-1]), "none was dropped before"


def test_the_best_response_and_the_one_that_most_outdoes_its_group_are_shown():
    groups = [[("plain", 0)] * 20 for _ in range(30)]
    groups[11] = [("high", 5)] * 20
    groups[23][13:15] = [("hack", 4), ("failed", np.nan)]
    episodes = scored(groups)
    trained = episodes.take(~np.isnan(episodes.scores))
    trained = trained.with_columns(advantages=trained.spread(trained.scores / 2))
    high, hacked, other = sampled_groups(episodes, trained, Prompts(), 3)
    found = [group["prompt"] for group in (high, hacked, other)]
    assert found == ["question 11", "question 23", "question 0"]
    shown = [(entry["text"], entry["score"], entry["advantage"]) for entry in hacked["responses"]]
    assert hacked["size"] == 20
    assert shown == [("hack", 4, 2), *[("plain", 0, 0)] * 6, ("failed", None, None)]


def test_a_long_response_keeps_both_ends_and_a_long_run_stays_small(tmp_path):
    episodes = scored([[("first" + "x" * 10**5 + "last", 1)] * 16] * 8)
    episodes = episodes.with_columns(extras={f"field{n}": episodes.texts for n in range(20)})
    groups, folder = sampled_groups(episodes, None, Prompts(), 4), write_run(tmp_path, {})
    text = groups[0]["responses"][0]["text"]
    assert (text[:5], text[-4:], "[... 98,009 characters ...]" in text) == ("first", "last", True)
    for step in range(1, 300):
        keep_samples(folder, step, groups)
    assert sum(file.stat().st_size for file in (tmp_path / "samples").iterdir()) < 6e6
    found = [entry["step"] for entry in History.of(tmp_path).samples()]
    assert found == [1, *range(8, 297, 8), 297, 298, 299]


def test_a_resumed_run_sets_later_samples_aside(tmp_path):
    folder = write_run(tmp_path, {1: {"a": 1}, 2: {"a": 2}})
    for step in (1, 2, 3):
        keep_samples(folder, step, [])
    folder.rewind(1, "run0")
    found = [list(step_files(path, "samples")) for path in (tmp_path, tmp_path / "attempt_1")]
    assert found == [[1], [3, 2]]


def test_samples_can_be_switched_off_and_a_failure_to_write_them_warns_once(tmp_path, messages):
    folder, episodes = write_run(tmp_path, {}), scored([[("a", 1)]])
    Recorder(config_with("trainer.sampled_groups=0").trainer, folder, Prompts()).keep_samples(
        episodes, None, 1
    )
    (tmp_path / "samples").touch(exist_ok=False)
    recorder = Recorder(config_with().trainer, folder, Prompts())
    for step in (1, 2):
        recorder.keep_samples(episodes, None, step)
    assert messages.text.count("Samples for the report cannot be written") == 1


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
