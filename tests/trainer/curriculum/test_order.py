import pytest

from config.schema import ROLLOUT, DataConfig, TrainerConfig
from tests.support.counting import Rows
from tests.trainer.episodes.test_scheduler import ASYNC, BASE, steps_of
from trainer.curriculum.order import Order, RunLength
from trainer.storage.checkpoint import Backlog, Progress

DYNAMIC = {"algorithm.filter_groups.enable": True}


def epochs(**data):
    trainer = TrainerConfig(total_epochs=2, total_training_steps=99)
    length = RunLength(11, 3, trainer)
    order = Order(
        Rows([(1, True)] * 11), DataConfig(train_batch_size=3, **data), trainer, 1, Progress()
    )
    rows = [draw.row for step in range(length.total_steps) for draw in order.draw(3, step)]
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
    length = RunLength(len(rows), 4, config.trainer)
    expected = []
    for step, (_, meter) in enumerate(list(steps_of([config], rows, [1], resumes={5})), start=1):
        backlog = Backlog(draws=list(range(int(meter["buffered"]))))
        expected.append(length.expected_steps(Progress(step, meter["drawn"], backlog=backlog)))
    steps = len(expected)
    assert expected[-2] in (steps, steps + 1)
    assert expected[steps // 2] == pytest.approx(steps, rel=0.2)
    assert (steps == length.total_steps) == (mode in (ASYNC, {}))
