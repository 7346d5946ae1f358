"""A session's rows and losses on a head that is not linear, and on several ranks."""

import pytest

from config.errors import UserError
from tandem_internal.session_values import Row
from tests.support.launches import ACTOR
from tests.support.models import stock_model
from tests.support.peers import needs_peers
from tests.support.workers import RecordingWorker, local_workers, open_workers
from tests.trainer.session.test_rows import SMALL_MICRO_BATCHES, assert_equal_to_formulas, run


def test_each_rows_temperature_comes_after_a_soft_cap(tiny_model):
    folder = tiny_model("gemma2")
    with local_workers(folder, worker_class=RecordingWorker) as workers:
        assert_equal_to_formulas(workers, stock_model(folder), ["cross_entropy"])


@needs_peers
@pytest.mark.slow
@pytest.mark.usefixtures("ray_cluster")
def test_sharding_and_sequence_parallelism_change_nothing(tiny_model):
    with open_workers(2) as load:
        for ranks in (1, 2):
            split = f"{ACTOR}.fsdp_config.ulysses_sequence_parallel_size={ranks}"
            workers = load(tiny_model(), SMALL_MICRO_BATCHES, split)
            rows = [Row([5] * 15, [6, 7]), Row([4] * 15, [3])]
            with pytest.raises(UserError, match="IndexError"):  # It fails on one rank.
                run(workers, rows, lambda log_probs: log_probs[1])
            assert_equal_to_formulas(workers, stock_model(tiny_model()))
