import dataclasses
import io

import numpy as np
import pytest

from config.errors import UserError
from rollout.batch import Prompt, objects
from rollout.image_input import ImageInput
from tests.support.runs import scored
from trainer.storage.episode_files import SavedStep
from trainer.storage.upgrade import STEPS


@pytest.fixture
def saved():
    batch = scored([[("caf\xe9 \ud800", 1), ("", np.nan)]])
    pixels = np.arange(24, dtype=np.uint8).reshape(2, 3, 2, 2)
    image_input = ImageInput(
        pixels, (0.5,) * 3, (0.25,) * 3, "digest", (2, 1, 2), 2, np.array([1, 2])
    )
    batch = batch.with_columns(
        prompts={0: Prompt(0, np.array([3, 4, 4], np.int32), 17, (image_input,))},
        teacher_prompts=objects([np.array([8, 9], np.int32), np.zeros(0, np.int32)]),
        restarts=np.array([False, True, False, False]),
        sampler_log_probs=np.array([-1, -2, -3, -4], np.float32),
        extras={"feedback": objects([{"a": [1]}, None])},
    )
    return SavedStep(batch, 3, 10, {"kl_coefficient": 0.25}, "vocabulary")


def test_all_that_a_loss_reads_comes_back(saved, tmp_path):
    saved.write(file := tmp_path / "step_3.npz")

    def plain(value):
        if isinstance(value, np.ndarray):
            items = list(map(plain, value)) if value.dtype == object else value.tolist()
            return str(value.dtype), items
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    assert repr(plain(dataclasses.asdict(SavedStep.read(file)))) == repr(
        plain(dataclasses.asdict(saved))
    )


def test_a_damaged_foreign_or_newer_file_is_refused(saved, tmp_path, monkeypatch):
    saved.write(file := tmp_path / "step_3.npz")
    valid = file.read_bytes()
    np.savez(pickled := io.BytesIO(), record=objects([print]))
    np.save(array := io.BytesIO(), np.zeros(3))
    for content in (
        b"",
        b"{}",
        valid[:-40],
        valid.replace(b"digest", b"digist"),
        pickled.getvalue(),
        array.getvalue(),
    ):
        file.write_bytes(content)
        with pytest.raises(UserError, match=r"step_3\.npz cannot be read"):
            SavedStep.read(file)
    file.write_bytes(valid)
    monkeypatch.setitem(STEPS, "episodes", [])
    with pytest.raises(UserError, match="from a newer Tandem"):
        SavedStep.read(file)
