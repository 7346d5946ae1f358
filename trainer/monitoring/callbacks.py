"""Call the user's functions after each step."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from config.errors import StopError
from tandem_internal.json_values import to_json_value
from tandem_internal.registry import Registry
from tandem_internal.step import Step

if TYPE_CHECKING:  # Checking a config must not import transformers.
    from rollout.batch import Batch
    from trainer.monitoring.episodes.record import Describer
    from trainer.monitoring.meter import Meter

Callback = Callable[[Step], object]
CALLBACKS: Registry[Callback] = Registry()
register_callback = CALLBACKS.register


class Callbacks:
    """The callbacks of a run."""

    def __init__(self, names: list[str], describer: Describer) -> None:
        self._names, self._describer = names, describer

    def after_step(self, number: int, episodes: Batch, trained: Batch | None, meter: Meter) -> Step:
        """Call each one, add their metrics to the meter, and return the step with their wishes."""
        step = Step(number, meter.plain(), lambda: self._records(episodes, trained, number))
        for name in self._names:
            CALLBACKS[name](step)
            for metric, value in step.metrics.items():
                step.metrics[metric] = value = to_json_value(value)
                if not (isinstance(metric, str) and isinstance(value, numbers.Real)):
                    raise StopError(
                        f"The callback {name} set the metric {metric!r:.60} to {value!r:.60}. Give "
                        "it a number."
                    )
        meter |= step.metrics
        return step

    def _records(self, episodes: Batch, trained: Batch | None, step: int) -> list[dict[str, Any]]:
        if episodes.scores is None:
            return []
        return list(self._describer.records(episodes, trained, step=step))
