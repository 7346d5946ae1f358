"""Which episodes a run keeps, and how it stays within its bound."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from config.errors import TemporaryError
from rollout.batch import Batch, objects
from tests.support.launches import config_with
from tests.support.runs import Prompts, recorder_of, scored, write_run
from tests.support.stored_episodes import episode, write_step
from trainer.curriculum.budget import fresh_state
from trainer.evaluation import validation
from trainer.monitoring.episodes import sample
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.monitoring.episodes.record import Describer
from trainer.monitoring.episodes.size_limit import within_limit
from trainer.monitoring.meter import Meter
from trainer.storage import sample_files
from trainer.storage.group_log import GroupLog
from trainer.storage.sample_files import steps_to_keep


def test_each_environment_has_its_best_its_worst_and_its_failures_kept():
    groups = [[("plain", 0)] * 4 for _ in range(30)]
    groups[3], groups[5][1], groups[7][0] = [("high", 5)] * 4, ("hack", 5), ("low", -1)
    groups[9][2], groups[21][3], groups[25][0] = ("down", np.nan), ("fair", 1), ("poor", -3)
    batch = scored(groups)
    batch = batch.with_columns(
        prompts={
            key: replace(one, environment="ab"[key >= 20]) for key, one in batch.prompts.items()
        },
        extras={"failure_kind": np.where(np.isnan(batch.scores), "infrastructure", None)},
    )
    trained = batch.take(~np.isnan(batch.scores))
    trained = trained.with_columns(advantages=trained.spread(trained.scores / 2))
    config = config_with("environments.a.weight=1", "environments.b.weight=1")
    records = list(sample.sampled_records(batch, trained, Describer(Prompts(), config), 0, seed=1))
    assert {one["group"]: one["kept"] for one in records} == {
        5: ["best"],
        7: ["worst"],
        9: ["failure"],
        21: ["best"],
        25: ["worst"],
    }
    assert [one["advantage"] for one in records[:12]] == [
        0,
        2.5,
        0,
        0,
        -0.5,
        0,
        0,
        0,
        0,
        0,
        None,
        0,
    ]


def test_long_groups_are_drawn_as_often_as_short_ones(monkeypatch):
    monkeypatch.setattr(sample, "RANDOM_TOKENS", 1000)
    batch = Batch.of_rows([([key], [5] * (900 if key < 4 else 1)) for key in range(16)])
    drawn = [sample._random_groups(batch, None, seed) for seed in range(1000)]
    assert set(map(len, drawn)) == {4}
    assert np.bincount(np.ravel(drawn)) / 1000 == pytest.approx([0.25] * 16, abs=0.05)


@pytest.mark.parametrize(("size", "fewest"), [(1, 128), (100, 20), (2000, 2)])
def test_a_long_run_is_thinned_evenly_and_keeps_its_first_and_latest_step(size, fewest):
    kept = set()
    for step in range(1, 1501):
        kept = steps_to_keep(dict.fromkeys([*kept, step], size), 5000)
        assert {1, step} <= kept and len(kept) <= 256 and len(kept) * size <= 5000
    assert len(kept) >= fewest and np.diff(sorted(kept)).max() <= 2 * 1500 / fewest


def long_groups(scores, characters):
    """Responses of random hexadecimal digits, which compress to about half."""
    chance = np.random.default_rng(0)
    return scored([[(chance.bytes(characters // 2).hex(), one) for one in own] for own in scores])


def test_long_episodes_stay_within_the_bound_and_cover_the_whole_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sample_files.MOST_BYTES, "train", 120_000)
    recorder = recorder_of(write_run(tmp_path, {}, "trainer.sampled_groups=1"))
    batch = long_groups([[0] * 7 + [5], [-5] + [0] * 7, [0] * 8], 3000)
    for step in range(1, 41):
        recorder.keep_step(batch, None, (), Meter(), step)
        files = sample_files.sample_files(tmp_path, "train")
        assert sum(file.stat().st_size for file in files.values()) <= 120_000
    assert {1, 40} <= files.keys() and np.diff(sorted(files)).max() <= 10
    for step in files:
        kept = StoredEpisodes(tmp_path).read(step)
        assert {(len(one["output"]), one["group_size"]) for one in kept} == {(3000, 8)}
        assert any("random" in one["kept"] for one in kept)
        for reason, reward in (("best", 5), ("worst", -5)):
            own = [one for one in kept if reason in one["kept"]]
            assert "random" in own[0]["kept"] or reward in [one["reward"] for one in own]


def test_a_large_step_loses_its_tokens_first_and_a_huge_episode_warns(
    tmp_path, monkeypatch, messages
):
    monkeypatch.setitem(sample_files.MOST_BYTES, "train", 120_000)
    tokens = [{"context": np.random.default_rng(0).bytes(4000).hex()}]
    fitted = within_limit([episode(sample=place, segments=tokens) for place in range(4)], "train")
    assert fitted == [episode(sample=place, segments=[]) for place in range(4)]
    recorder_of(write_run(tmp_path, {})).keep_step(long_groups([[1]], 30_000), None, (), Meter(), 1)
    assert "one episode takes over 10,000 bytes" in messages.text
    assert StoredEpisodes(tmp_path).steps() == []


def test_files_are_thinned_set_aside_at_a_resume_and_skipped_if_damaged(tmp_path, monkeypatch):
    folder, stored = write_run(tmp_path, {}), StoredEpisodes(tmp_path)
    monkeypatch.setattr(sample_files, "MOST_STEPS", 8)
    for step in range(1, 10):
        write_step(tmp_path, step, [episode()])
    write_step(tmp_path, 8, [episode()], "validation")
    assert stored.steps() == [1, 2, 4, 6, 7, 8, 9]
    folder.rewind(6, "run0")
    assert (stored.steps(), stored.steps("validation")) == ([1, 2, 4, 6], [])
    assert StoredEpisodes(tmp_path / "attempt_1").steps() == [7, 8, 9]
    file = tmp_path / "samples/step_2.json.gz"
    file.write_bytes(file.read_bytes()[:40])
    assert [len(stored.read(step)) for step in (1, 2, 3)] == [1, 0, 0]


def test_a_response_stays_whole_and_a_huge_field_keeps_its_ends(tmp_path):
    text = "first" + "x" * 10**4 + "last"
    batch = scored([[(text, 1)]]).with_columns(extras={"tokens": objects([text])})
    recorder_of(write_run(tmp_path, {})).keep_step(batch, None, (), Meter(), 1)
    [kept] = StoredEpisodes(tmp_path).read(1)
    field = kept["fields"]["tokens"]
    assert (kept["output"], kept["tokens"]) == (text, 2)
    assert (field[:5], field[-4:], "[... 8,009 characters ...]" in field) == ("first", "last", True)


def test_without_a_sample_no_text_is_kept_and_a_failure_to_write_warns_once(tmp_path, messages):
    folder, batch = write_run(tmp_path, {}, "trainer.sampled_groups=0"), scored([[("a", 1)]])
    recorder_of(folder).keep_step(batch, None, (), Meter(), 1)
    [group] = GroupLog(tmp_path).table().to_pylist()
    assert group["scores"] == [1] and not GroupLog(tmp_path).prompts([group["prompt_id"]])
    (tmp_path / "samples").touch(exist_ok=False)
    for step in (2, 3):
        recorder_of(write_run(tmp_path, {})).keep_step(batch, None, (), Meter(), step)
    assert messages.text.count("The sample of episodes cannot be written") == 1


def test_a_fault_in_a_record_only_warns_and_a_stop_signal_passes(tmp_path, messages, monkeypatch):
    def fail(*_):
        raise error

    recorder = recorder_of(write_run(tmp_path, {}, f"trainer.rollout_data_dir={tmp_path}/d"))
    monkeypatch.setattr(Batch, "row_sums", fail)
    error = IndexError("no such row")
    recorder.keep_step(scored([[("a", 1)]]), None, (), Meter(), 1)
    assert messages.text.count("cannot be written (IndexError: no such row)") == 3
    error = TemporaryError("Stopped by SIGTERM.")
    with pytest.raises(TemporaryError):
        recorder.keep_validation([scored([[("a", 1)]])], 1)


def test_a_fault_in_the_logged_samples_or_the_unsolved_prompts_only_warns(
    tmp_path, messages, monkeypatch
):
    monkeypatch.setattr(validation, "_sampled", lambda *_: scored([[("a", 1)]]))
    monkeypatch.setattr(validation, "_score_metrics", lambda *_: {"acc": 1})
    monkeypatch.setattr(Prompts, "__getitem__", lambda *_: 1 / 0)
    recorder = recorder_of(write_run(tmp_path, {}))
    assert validation.validate_by_sampling({"": None}, None, 1, 1, recorder, None, {})["acc"] == 1
    assert "log_val_generations cannot be written (ZeroDivisionError" in messages.text
    budget = fresh_state(1)
    budget.rows["unsolved"] = 1000
    recorder.keep_never_solved(SimpleNamespace(environments={}, budget=budget))
    assert "never solved cannot be written (ZeroDivisionError" in messages.text


def test_a_step_whose_update_fails_is_still_dumped(tmp_path):
    recorder = recorder_of(
        write_run(tmp_path / "run", {}, f"trainer.rollout_data_dir={tmp_path}/d")
    )
    with pytest.raises(MemoryError), recorder.dumping_on_failure(scored([[("a", 1)]]), 1):
        raise MemoryError
    [dumped] = StoredEpisodes(tmp_path / "run").read(1, with_dumps=True)
    assert (dumped["output"], dumped["advantage"]) == ("a", None)


def test_an_earlier_releases_dump_is_read_and_another_runs_is_not(tmp_path):
    write_run(tmp_path / "run", {}, f"trainer.rollout_data_dir={tmp_path}/d")
    line = {"score": 0.5, "tokens": "many", "input": "Q", "output": "A", "group": 3, "step": 1}
    (tmp_path / "d/1.jsonl").write_text(json.dumps(line) + '\n{"half')
    stored = StoredEpisodes(tmp_path / "run")
    [read] = stored.read(1, with_dumps=True)
    assert (read["reward"], read["tokens"], read["fields"]) == (0.5, None, {"tokens": "many"})
    owner = tmp_path / "d/.tandem_run"
    owner.write_text(owner.read_text().replace("run0", "run1"))
    assert stored.steps(with_dumps=True) == []
