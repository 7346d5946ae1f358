"""Kept sets stay with their tokens from the sampler's logits to the trainer's bitmaps."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from config.log import forget_warnings
from rollout.batch import Batch, Finish, objects
from rollout.chat.trace import Trace
from rollout.engines.base import Completion
from rollout.engines.bitmaps import is_left_out, kept_bitmaps
from rollout.episodes import Transcript, batch_of, completions_of
from rollout.kept_sets import KeptSets, encode_sets
from tests.support import naive
from tests.support.kept_sets import as_mask, bitmaps, recorded_mask, with_random_sets
from trainer.algorithms import kept_sets as monitor
from trainer.storage.buffer_file import read_buffer, write_buffer
from trainer.storage.episode_files import SavedStep
from workers.batching.kept_sets import bitmaps_of
from workers.batching.packing import pack

CPU = torch.device("cpu")
A, B = (np.int32(ids).tobytes() for ids in ([5], [6, 7]))


def allowed(sets, vocabulary):
    return (~is_left_out(bitmaps_of(sets, vocabulary, CPU), vocabulary)).numpy()


def stored_and_read(batch, folder):
    write_buffer([batch], folder)
    record = SimpleNamespace(progress=SimpleNamespace(backlog=SimpleNamespace(responses="")))
    return read_buffer(SimpleNamespace(record=record, folder=folder))


@pytest.mark.parametrize("seed", range(25))
def test_any_rows_in_any_order_are_packed_with_their_own_sets(seed):
    random = np.random.default_rng(seed)
    vocabulary = int(random.choice([31, 32, 33, 64, 321, 1000]))
    batch, mask = with_random_sets(
        naive.random_batch(seed, vocabulary=vocabulary), seed, vocabulary
    )
    logits = torch.randn(mask.shape).masked_fill(torch.tensor(~mask), -torch.inf)
    sets = encode_sets(kept_bitmaps(logits).numpy().view(np.int32))
    assert np.array_equal(as_mask(sets, vocabulary), mask)

    order = random.permutation(len(batch))[: random.integers(4, len(batch))]
    by_row = batch.split(mask)
    plain = batch.take(order[:1]).with_columns(kept_sets=None)
    rows = Batch.concat([plain, batch.take(order[1:3]).only(), batch.take(order[3:])])
    row_masks = [np.ones_like(by_row[order[0]]), *(by_row[row] for row in order[1:])]
    expected = np.concatenate(row_masks)[rows.mask]
    packed = pack(rows, CPU).kept_sets
    assert np.array_equal(allowed(packed, vocabulary), expected)
    start, end = np.sort(random.integers(0, len(expected) + 1, 2))
    for part in (slice(start, end), slice(0, 0), random.random(len(expected)) < 0.5):
        assert np.array_equal(allowed(packed.take(part), vocabulary), expected[part])
    # Another model of the family may pad its vocabulary to another size.
    assert np.array_equal(allowed(packed, vocabulary - 7), expected[:, :-7])
    assert np.array_equal(allowed(packed, vocabulary + 40)[:, :vocabulary], expected)


def test_a_set_costs_its_ids_or_a_bit_for_each_token_and_a_repeat_costs_nothing():
    vocabulary, sizes = 151936, (1, 20, 4748, 4749, 150000)
    sets = encode_sets(bitmaps(np.arange(vocabulary) < np.array(sizes)[:, None]))
    assert list(map(len, sets)) == [4, 80, 18992, 18996, 18996]
    assert KeptSets.of(sets[-1:] * 1000).nbytes == 18996 + 8 * 1000


def test_rows_without_sets_carry_nothing():
    batch = batch_of({0: Transcript().add_turn((), Completion(0, [5], [-1.0], Finish.STOP, [0]))})
    assert batch.kept_sets is None
    assert pack(naive.random_batch(), CPU).kept_sets is None


def test_turns_and_parts_without_sets_are_unrestricted():
    def reply(*sets):
        return Completion(0, [5, 6], [0.0, -1.0], Finish.STOP, [0, 0], kept_sets=list(sets))

    transcript = (
        Transcript().add_turn((), reply()).add_turn((9,), reply(A, B)).add_turn((9,), reply())
    )
    batch = batch_of({0: transcript})
    assert batch.kept_sets[0].encoded() == [b"", b"", b"", A, B, b"", b"", b""]
    found = Completion.joined([reply(), reply(A, B), reply()]).kept_sets
    assert found == [b"", b"", A, B, b"", b""]
    failed = batch.with_columns(mask=np.zeros(8, bool))
    assert failed.sampled.tolist() == [False, True, False, True, True, False, False, True]


def test_a_turn_without_choices_of_experts_gets_zeros():
    known = Completion(0, [5, 6], [-1.0] * 2, Finish.STOP, [0, 0], np.arange(1, 5).reshape(4, 1, 1))
    transcript = (
        Transcript().add_turn((), known.part(0)).add_turn((9,), known.first(1, prompt_length=3))
    )
    assert batch_of({0: transcript}).routed_experts[0].response.ravel().tolist() == [0, 0, 2, 3]


def test_files_keep_the_sets(tmp_path):
    batch, mask = with_random_sets(naive.random_batch())
    zeros = np.zeros(len(mask), np.int32)
    batch = batch.with_columns(
        texts=objects([""] * len(batch)), sampler_log_probs=zeros, weight_versions=zeros
    )
    SavedStep(batch, 1, 1, {}, "").write(tmp_path / "step.npz")
    assert np.array_equal(recorded_mask(SavedStep.read(tmp_path / "step.npz").episodes), mask)
    resumed = completions_of(stored_and_read(batch, tmp_path))
    rows = {key: Transcript().add_turn((), completion) for key, completion in resumed.items()}
    assert np.array_equal(recorded_mask(batch_of(rows)), mask)


def test_a_buffer_keeps_losses_but_neither_outages_nor_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "made-up-value-0123456789")
    traces = [
        Trace(failure="It raised.", counts=Counter(calls=2)),
        Trace(failure="It is down.", is_outage=True),
        Trace(exchanges=[{"reply": secret}]),
    ]
    batch = Batch.of_rows([([1], [2])] * 3).with_columns(
        traces=objects(traces), images=objects([()] * 3)
    )
    [kept] = stored_and_read(batch, tmp_path).traces
    assert kept == traces[0]
    assert kept.counts["other"] == 0


def test_large_sets_are_measured_and_warned_of_once(monkeypatch, messages):
    batch = Batch.of_rows([([1], [5, 6, 5, 5])]).with_columns(
        kept_sets=objects([KeptSets.of([A, B, A, b""])])
    )
    assert monitor.kept_set_metrics(batch) == {
        "kept_sets/bytes_per_token": 11,
        "kept_sets/forced_ratio": 0.5,
    }
    monkeypatch.setattr(monitor, "WARNING_BYTES", 40)
    for _ in range(2):
        monitor.kept_set_metrics(batch)
    assert messages.text.count("top_k=512") == 1
    forget_warnings()  # Another run of a sweep begins.
    monitor.kept_set_metrics(batch)
    assert messages.text.count("top_k=512") == 2
