"""A replica that answers every slice, while its episodes do nothing."""

from concurrent.futures import Future

import numpy as np
import pytest

from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode
from rollout.replica import EngineWork, SliceResult
from single_controller.base.errors import WorkerError
from tests.support.counting import CountingGroup
from tests.support.launches import ROLLOUT, config_with
from trainer.cluster.generator import Generator
from trainer.cluster.stop_signals import StopSignals


class IdleGroup(CountingGroup):
    """Its engine takes a step in the slices whose numbers are given, and no episode ever ends."""

    def __init__(self, working_slices):
        super().__init__([1])
        self.working_slices, self.seconds = working_slices, []

    def start_call(self, method, arguments):
        self.seconds.append(arguments[0][0].seconds)
        call = Future()
        call.set_result(
            [
                SliceResult(
                    Batch.of_rows([]), EngineWork(steps=len(self.seconds) in self.working_slices)
                )
            ]
        )
        call.get = call.result
        return call


@pytest.mark.parametrize(
    ("agent_timeout_s", "working_slices", "waited_s"), [(1, (), 10), (1, (8,), 14), (20, (), 22)]
)
def test_it_is_given_up_after_the_stall_timeout_but_not_before_an_agent(
    agent_timeout_s, working_slices, waited_s
):
    config = config_with(
        "trainer.stall_timeout_s=10", f"{ROLLOUT}.agent.timeout_s={agent_timeout_s}"
    )
    group = IdleGroup(working_slices)
    generator = Generator(group, StopSignals(), EngineSettings.of(config, "hf"))
    with pytest.raises(WorkerError, match=r"No progress in generate .* rank 0 is blocked"):
        generator.sample([Episode(Prompt(0, np.array([1])), 0)], Sampling(4), "test")
    assert sum(group.seconds) == pytest.approx(waited_s, abs=0.5)
