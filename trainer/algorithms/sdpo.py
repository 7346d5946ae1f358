"""SDPO and on-policy distillation: the actor learns from a teacher's next-token distributions on
its own responses."""

from dataclasses import replace

import numpy as np

from config.errors import StopError
from config.log import log
from config.schema import DISTILLATION, Config
from rollout.batch import Array, Batch
from trainer.algorithms.policy_gradient import PolicyGradient
from trainer.algorithms.reprompt import add_teacher_prompts
from trainer.algorithms.roles import teacher_role
from trainer.cluster.dispatch import Update
from trainer.cluster.generator import Generator
from trainer.episodes.environment import Environment
from trainer.monitoring.meter import Meter
from workers.roles import Roles


class Sdpo(PolicyGradient):
    """The distillation step.

    The teacher is another model, or the actor's own copy with hints in its prompt.
    """

    _has_warned_of_cuts = False

    @classmethod
    def roles(cls, config: Config) -> Roles:
        roles, distillation = super().roles(config), config.actor.self_distillation
        actor = roles["actor"]
        if config.trainer.val_only or not actor.training:
            return roles
        roles["actor"] = replace(actor, training=replace(actor.training, distillation=distillation))
        roles["teacher"] = teacher_role(
            config, actor, f"{DISTILLATION}.teacher_path", follows=distillation.has_ema_teacher
        )
        return roles

    def prepare(
        self, episodes: Batch, environment: Environment, generator: Generator, meter: Meter
    ) -> Batch:
        episodes = super().prepare(episodes, environment, generator, meter)
        if not self._teaches_itself:
            return episodes
        if episodes.has_branches and not any(
            branch.sees_prompt for row in episodes.branches() for branch in row
        ):
            raise StopError(
                "SDPO gives its teacher hints in the row's prompt, but the agent never sends that "
                f"prompt. Begin with conversation.generate(), or set {DISTILLATION}.teacher_path."
            )
        with meter.time("reprompt"):
            context = self.client.models["actor"].context
            episodes = add_teacher_prompts(
                episodes, environment.rows, self.config.actor.self_distillation, context, meter
            )
        cut = meter["self_distillation/reprompt_truncated_fraction"]
        if cut and not self._has_warned_of_cuts:
            self._has_warned_of_cuts = True
            log.warning(
                "warning: %.0f%% of the teacher's prompts were too long and were cut, which may "
                "lose their hints. Raise %s.max_reprompt_len, or lower data.max_response_length.",
                100 * cut,
                DISTILLATION,
            )
        return episodes

    def learn(self, batch: Batch, step: int, meter: Meter) -> None:
        """Update the actor.

        The loss reads no advantages, so none are returned for the report to show.
        """
        super().learn(batch, step, meter)

    def rows_with_gradient(self, batch: Batch) -> Array:
        if not self._teaches_itself:
            return batch.trainable
        return batch.trainable & np.array([len(prompt) > 0 for prompt in batch.teacher_prompts])

    def _actor_update(self, batch: Batch, lr: float, *more_columns: str) -> Update:
        if not self._teaches_itself:
            return super()._actor_update(batch, lr)
        update = super()._actor_update(batch, lr, "teacher_prompts")
        # A row that the teacher has no hint for counts as a sequence with no loss, but its tokens
        # do not count.
        return replace(update, counted=update.computed)

    @property
    def _teaches_itself(self) -> bool:
        return not self.config.actor.self_distillation.teacher_path
