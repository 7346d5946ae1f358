"""What a session makes of the episodes that its engines return."""

from unittest.mock import Mock

import numpy as np
import pytest

from config.errors import UserError
from rollout.batch import Batch, Finish, objects
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from trainer.session.calls import Call
from trainer.session.groups import RunningGroups, SampleGroup


def test_log_probs_that_are_not_finite_fail_their_call():
    ended = Batch.of_rows([([1], [2, 3])]).with_columns(
        sampler_log_probs=np.array([-1, np.nan]),
        finish=np.array([Finish.STOP]),
        texts=objects([""]),
    )
    groups, call = RunningGroups(Mock(poll=lambda: [ended])), Call(Mock(), is_sampling=True)
    episodes = [Episode(ended.prompts[0], 0, sampling=Sampling(2))]
    groups.add(SampleGroup(call, episodes, 0, Mock()))
    groups.advance()
    with pytest.raises(UserError, match="NaN or infinite"):
        call.future.result(timeout=0)
