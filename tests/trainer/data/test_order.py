from config.schema import DataConfig, TrainerConfig
from trainer.data.order import PromptOrder


def epochs(**data):
    order = PromptOrder(
        11, DataConfig(train_batch_size=3, **data), TrainerConfig(total_epochs=2, total_training_steps=99)
    )
    rows = [row for _ in range(order.total_steps) for row in order.take(3).values()]
    return rows[:9], rows[9:]


def test_each_epoch_has_full_batches_in_an_order_that_the_seed_decides():
    first, second = epochs(seed=1)
    assert len(set(first)) == len(set(second)) == len(second) == 9
    assert first != second
    assert epochs(seed=1) == (first, second) != epochs(seed=2)
    assert epochs(shuffle=False) == (list(range(9)), list(range(9)))
