"""Stack a run's curriculum as RolloutBudget(Filter(UserSampler(Order)))."""

from dataclasses import replace

from config.schema import Config
from trainer.curriculum.base import Curriculum
from trainer.curriculum.budget import RolloutBudget, fresh_state
from trainer.curriculum.filter import Filter
from trainer.curriculum.order import Order
from trainer.curriculum.sampler import UserSampler
from trainer.data.prompts import PromptSet
from trainer.storage.snapshot import Snapshot


def build_curriculum(config: Config, rows: PromptSet, start: Snapshot) -> Curriculum:
    """Return the layers that the config asks for, each in the state that `start` holds for it."""
    group_size = config.rollout.n
    budget = config.algorithm.rollout_budget
    curriculum: Curriculum = Order(rows, config.data, config.trainer, group_size, start.progress)
    if config.data.sampler.class_path:
        curriculum = UserSampler(curriculum, rows, config.data, start.progress.sampler_state)
        budget = replace(budget, min_draw_probability=1)  # The user's sampler has the last word.
    if not config.algorithm.filter_key:
        return curriculum
    filtered = Filter(curriculum, config.algorithm, config.mode, group_size, rows)
    if not budget.enable:
        return filtered
    state = start.budget or fresh_state(len(rows))
    return RolloutBudget(filtered, budget, config.mode, group_size, config.trainer.seed, state)
