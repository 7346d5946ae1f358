"""An algorithm from outside the package gets the whole run around it."""

from functools import partial

import numpy as np
import pytest

from config.errors import StopError, UserError
from rollout.batch import Batch
from tests.support import naive
from tests.support.launches import (
    ACTOR,
    ROOT,
    assert_reward_rises,
    job_of,
    letter_task,
    read_metrics,
    resumed_copy,
    series,
    train,
)
from tests.support.models import stock_model
from tests.support.workers import local_workers
from trainer.algorithms.base import Schedule
from trainer.monitoring.meter import Meter
from trainer.plugins import OnlineAlgorithm, supervised_loss
from trainer.run import loop
from trainer.storage.episode_files import SavedStep

PLUGIN = ROOT / "examples" / "demo" / "rejection_sampling.py"
CHOSEN = [f"trainer.plugins={PLUGIN}", "algorithm.name=rejection_sampling"]
KEPT = "rejection_sampling/kept_so_far"


def test_rejection_sampling_learns_from_the_right_answers_and_resumes(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), *CHOSEN, f"{ACTOR}.optim.lr=1e-2"]
    line += ["plugins.rejection_sampling.min_score=0.3", "algorithm.adv_estimator=gae"]
    train(*line, "trainer.save_freq=14", "trainer.save_episodes=[1]")
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert not (tmp_path / "run/global_step_14/critic").exists(), "it declares only the actor"

    sampled = SavedStep.read(tmp_path / "run/episodes/step_1.npz").episodes
    right = sampled.take(sampled.scores >= 0.3)
    assert 0 < len(right) == metrics[1][KEPT] < len(sampled)
    model = stock_model(tiny_model())
    log_probs, _ = naive.log_probs_and_entropy(model, right)
    loss = naive.average(-log_probs, naive.padded(right, right.mask))
    norm = np.linalg.norm([one.norm() for one in naive.gradients(model, loss).values()])
    assert metrics[1]["actor/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics[1]["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)

    again = resumed_copy(line, tmp_path, 14)
    for name in (KEPT, "actor/loss"):
        assert series(again, name)[-2:] == series(metrics, name)[-2:]


def test_the_plugin_is_short():
    assert len(PLUGIN.read_text().splitlines()) < 60


@pytest.mark.parametrize(
    ("override", "problem"),
    [
        ("algorithm.name=rejection", "Did you mean rejection_sampling"),
        ("algorithm.name=sft", "does not offer sft"),
        (f"{ACTOR}.policy_loss.loss_mode=sdpo", "each choose an algorithm"),
    ],
)
def test_a_wrong_choice_is_refused(tmp_path, override, problem):
    with pytest.raises(UserError, match=problem):
        job_of(*letter_task(tmp_path, "model"), *CHOSEN, override)


class Mistaken(OnlineAlgorithm):
    def learn(self, batch, schedule, meter):
        self.actor.forward_backward(batch, self.loss)  # No optim_step follows.

    def state_dict(self):
        return {1: "a key that JSON turns into text"}


def test_mistakes_that_would_train_wrongly_are_refused(tiny_model):
    batch = naive.random_batch()
    with local_workers(tiny_model()) as workers:
        actor = workers.models.actor
        loss = partial(supervised_loss, config=workers.config.actor)
        algorithm = Mistaken(workers.config, workers.models)
        algorithm.loss = loss
        with pytest.raises(UserError, match="has no gradient"):
            actor.optim_step(0)
        with pytest.raises(UserError, match="share an id"):
            actor.forward(Batch.concat([batch, batch]), old_log_probs="log_probs")
        with pytest.raises(UserError, match="declared no model 'ref'"):
            workers.models["ref"]
        with pytest.raises(UserError, match="left the actor's update open"):
            loop.learn(algorithm, batch, Schedule(1, 1), 0, Meter())
        with pytest.raises(UserError, match="denominators of both"):
            actor.forward_backward(batch, loss)
        with pytest.raises(UserError, match="would not give back"):
            loop._state_of(algorithm)


def test_a_stop_within_an_update_saves_no_weights_under_the_last_step(
    tmp_path, tiny_model, monkeypatch
):
    learn = loop.learn

    def stopping(algorithm, episodes, schedule, *others):
        learned = learn(algorithm, episodes, schedule, *others)
        if schedule.step == 2:
            raise StopError("The plugin has had enough.")
        return learned

    monkeypatch.setattr(loop, "learn", stopping)
    with pytest.raises(StopError, match=r"enough\.$"):
        train(*letter_task(tmp_path, tiny_model()), "data.val_files=[]")
    assert not list(tmp_path.glob("run/global_step_*"))
