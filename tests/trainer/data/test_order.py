import pytest

from config.schema import ROLLOUT, DataConfig, TrainerConfig
from tests.support.counting import Rows
from tests.trainer.episodes.test_scheduler import ASYNC, BASE, steps_of
from trainer.data.order import PromptOrder
from trainer.storage.checkpoint import Backlog, Progress

DYNAMIC = {"algorithm.filter_groups.enable": True}


def epochs(**data):
    order = PromptOrder(
        11,
        DataConfig(train_batch_size=3, **data),
        TrainerConfig(total_epochs=2, total_training_steps=99),
    )
    rows = [row for _ in range(order.total_steps) for row in order.take(3).values()]
    return rows[:9], rows[9:]


def test_each_epoch_has_full_batches_in_an_order_that_the_seed_decides():
    first, second = epochs(seed=1)
    assert len(set(first)) == len(set(second)) == len(second) == 9
    assert first != second
    assert epochs(seed=1) == (first, second) != epochs(seed=2)
    assert epochs(shuffle=False) == (list(range(9)), list(range(9)))


@pytest.mark.parametrize(
    "mode",
    [
        DYNAMIC,
        DYNAMIC | {"data.gen_batch_size": 12},
        {"algorithm.rollout_budget.enable": True, f"{ROLLOUT}.n": 8},
        DYNAMIC | ASYNC,
        DYNAMIC | {f"{ROLLOUT}.partial.enable": True},
        ASYNC,
        {},
    ],
    ids=str,
)
def test_the_expected_steps_are_those_that_the_data_lasts_for(mode):
    sizes = {"data.train_batch_size": 4, "data.gen_batch_size": 4, "trainer.total_epochs": 6}
    config = BASE.with_values(sizes | mode)
    rows = Rows([(1 + row % 3, row % 4 == 0) for row in range(48)])
    expected = []
    for step, (_, meter) in enumerate(list(steps_of([config], rows, [1], resumes={5})), start=1):
        order = PromptOrder(len(rows), config.data, config.trainer)
        backlog = Backlog(draws=list(range(int(meter["buffered"]))))
        order.update_expected_steps(Progress(step, int(meter["drawn"]), backlog=backlog))
        expected.append(order.expected_steps)
    steps = len(expected)
    assert expected[-2] in (steps, steps + 1)
    assert expected[steps // 2] == pytest.approx(steps, rel=0.2)
    assert (steps == order.total_steps) == (mode in (ASYNC, {}))
