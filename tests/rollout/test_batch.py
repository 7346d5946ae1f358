import numpy as np
import pytest

from rollout.batch import Batch, objects
from rollout.episodes import request_seed


def batch():
    rows = Batch.of_rows([([9], [1, 2]), ([9], []), ([8, 7], [3, 4, 5])])
    return rows.with_columns(values=np.arange(5.0), extras={"tag": objects([["a"], ["b"], ["c"]])})


def test_taking_rows_keeps_their_tokens_prompts_and_extras():
    taken = batch().take([2, 1])
    assert [row.tolist() for row in taken.split(taken.token_ids)] == [[3, 4, 5], []]
    assert (taken.prompt_lengths.tolist(), taken.extras["tag"].tolist()) == ([2, 1], [["c"], ["b"]])
    assert list(batch().take(np.array([False, False, True])).prompts) == [1]
    assert batch().row_sums(batch().values).tolist() == [1, 0, 9]


def test_columns_join_by_id():
    shuffled = Batch.concat([batch().take([]), batch().take([2]), batch().take([1, 0])])
    assert batch().only().join(shuffled, "values").values.tolist() == [0, 1, 2, 3, 4]


def test_a_column_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="values has 3 values for 5 tokens"):
        batch().with_columns(values=np.zeros(3))


def test_seeds_differ_by_stream_episode_and_turn():
    seeds = {
        request_seed(stream, row, turn)
        for stream in ("1/train", "1/val", "2/train")
        for row in range(50)
        for turn in (0, 1)
    }
    assert len(seeds) == 300
    assert max(seeds) < 2**63
