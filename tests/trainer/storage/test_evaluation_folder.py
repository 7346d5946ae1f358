"""An evaluation takes over the folder of an interrupted one, and of no other."""

import pytest

from config.errors import UserError
from trainer.storage.evaluation_folder import RESULTS, SAMPLES, evaluating_into


def test_the_samples_of_a_running_or_finished_evaluation_stay(tmp_path):
    with evaluating_into(tmp_path):
        (tmp_path / SAMPLES).write_text("first")
        with pytest.raises(UserError, match="is in use by process"), evaluating_into(tmp_path):
            pass
        (tmp_path / RESULTS).write_text("{}")
    with pytest.raises(UserError, match="holds an evaluation already"), evaluating_into(tmp_path):
        pass
    assert (tmp_path / SAMPLES).read_text() == "first"


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(UserError, match="file cannot be written"), evaluating_into(file):
        pass
