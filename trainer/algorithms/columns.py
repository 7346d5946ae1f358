"""The columns that are computed only because an estimator or a loss has declared them."""

import math
from collections.abc import Callable, Iterable

import numpy as np

from config.errors import StopError, suggestion
from config.schema import Config
from rollout.batch import Array, Batch, Prompt, objects
from tandem_internal.json_values import to_json_value
from tandem_internal.registry import Registry
from trainer.algorithms.advantages import ESTIMATORS
from workers.losses.policy import chosen_loss

COLUMNS: Registry[Callable[[Batch], Array]] = Registry()
"""Each computes a column from a batch, with a number for each row or token."""
register_column = COLUMNS.register


def needs_reference(config: Config) -> bool:
    """Return whether a KL term, the estimator or the loss reads the reference model's log-probs."""
    estimator = ESTIMATORS.get(config.algorithm.adv_estimator)
    loss = chosen_loss(config.actor, config.correction)
    return (
        config.actor.use_kl_loss
        or config.algorithm.use_kl_in_reward
        or loss.needs_ref_log_probs
        or bool(estimator and estimator.needs_ref_log_probs)
    )


def with_data_columns(
    batch: Batch, names: Iterable[str], extra_info_of: Callable[[Prompt], dict[str, object]]
) -> Batch:
    """Take from the rows' data those of the columns that no plugin or reward gives."""
    wanted = [name for name in names if name not in COLUMNS and name not in batch.extras]
    if not wanted:
        return batch
    infos = {group_id: extra_info_of(prompt) for group_id, prompt in batch.prompts.items()}
    found = [name for name in wanted if any(name in info for info in infos.values())]
    columns = {
        name: objects(
            [to_json_value(infos[group_id].get(name)) for group_id in batch.groups.tolist()]
        )
        for name in found
    }
    return batch.with_columns(extras=batch.extras | columns)


def with_declared_columns(batch: Batch, names: Iterable[str]) -> Batch:
    """Put these columns into `extras` as numbers: one for each row, or an array for each."""
    for name in names:
        column = _computed(batch, name) if name in COLUMNS else _as_numbers(batch, name)
        batch = batch.with_columns(extras=batch.extras | {name: column})
    return batch


def _computed(batch: Batch, name: str) -> Array:
    values = np.asarray(COLUMNS[name](batch), dtype=np.float64)
    if values.shape not in ((len(batch),), batch.mask.shape):
        raise StopError(
            f"The column {name} has the shape {values.shape}. Its function must return one number "
            f"for each of the {len(batch)} rows, or of the {len(batch.mask)} tokens."
        )
    return values if len(values) == len(batch) else objects(batch.split(values))


def _as_numbers(batch: Batch, name: str) -> Array:
    if name not in batch.extras:
        raise StopError(
            f"The estimator or the loss needs the column {name}, which is not registered, no field "
            f"of the reward and no column of the data.{suggestion(name, [*COLUMNS, *batch.extras])}"
        )
    numbers = []
    for value in batch.extras[name]:
        try:
            numbers.append(float(value))  # A CSV file holds numbers as text.
        except (TypeError, ValueError):
            numbers.append(math.nan)
        if not math.isfinite(numbers[-1]):
            raise StopError(
                f"The column {name} must hold a finite number for each response, and holds "
                f"{value!r:.60}."
            )
    return np.array(numbers)
