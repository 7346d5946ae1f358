"""On-policy distillation as in verl: each row goes to one teacher, which scores its tokens.

A teacher gives only its log-prob of each sampled token, or its top k tokens. That is little enough
to pass through the driver, so a teacher on the workers and one behind a URL are called alike. A
served one starts on each episode as it ends, while others still generate.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from config.errors import StopError, UserError
from config.findings import Finding, findings_for
from config.schema import ACTOR_ROLE, TEACHER_LOSS, TEACHERS, Config, PolicyModelConfig
from rollout.batch import Array, Batch, objects
from rollout.models.meta_model import context_window
from rollout.tokenizer import Tokenizer
from trainer.algorithms.base import Schedule, Setup
from trainer.algorithms.policy_gradient import PolicyGradient
from trainer.algorithms.registry import register_algorithm
from trainer.algorithms.roles import REFERENCE_KEYS
from trainer.cluster.models import Models
from trainer.console.bars import bar
from trainer.console.findings import failures_of
from trainer.curriculum.base import Curricula
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet
from trainer.episodes.source import Source
from trainer.monitoring.meter import Meter
from trainer.served.teacher import served_teacher, teacher_problems
from trainer.storage.snapshot import Snapshot
from workers.losses.teacher import METRICS, teacher_loss
from workers.roles import Role, Roles

KEY_COLUMN = "teacher_key"
"""The extra column with each row's value of `distillation.teacher_key`, which a replay reads."""
KEYS_SHOWN = 5


class Routing:
    """Which teacher takes which row."""

    def __init__(self, config: Config) -> None:
        teachers = config.distillation.teachers
        self.column = config.distillation.teacher_key
        self.lone_teacher = next(iter(teachers)) if len(teachers) == 1 else None
        self.owners = {key: name for name, teacher in teachers.items() for key in teacher.key}
        self._reads_source = self.column == config.data.reward_fn_key

    def key_of(self, example: Example) -> str | None:
        value = example.data_source if self._reads_source else example.extra_info.get(self.column)
        return None if value is None else str(value)

    def teacher_of(self, key: str | None) -> str | None:
        return self.lone_teacher or self.owners.get(key or "")

    def findings(self, rows: PromptSet) -> Iterator[Finding]:
        """Check that each training row has a teacher, and each teacher a row."""
        if self.lone_teacher:
            return
        counts: Counter[str | None] = Counter()
        first_rows: dict[str | None, str] = {}
        for example in map(rows.__getitem__, range(len(rows))):
            counts[key := self.key_of(example)] += 1
            first_rows.setdefault(key, example.location)
        problems = [
            f"{first_rows[key]}: {count:,} row(s), this one first, have {self.without_teacher(key)}"
            for key, count in counts.items()
            if not self.teacher_of(key)
        ]
        yield from findings_for("teachers", problems[:KEYS_SHOWN], "Each row has a teacher.")
        for name in sorted({*self.owners.values()} - {*map(self.teacher_of, counts)}):
            text = f"No training row has the {self.column} of {TEACHERS}.{name}.key, so it is idle."
            yield Finding("teachers", "warn", text)

    def without_teacher(self, key: str | None) -> str:
        if key is None:
            return f"no {self.column}. Fill it in, or name the column in distillation.teacher_key."
        return (
            f"the {self.column} {key!r:.100}, which no teacher takes. They take "
            f"{', '.join(map(repr, self.owners))}. Add it to a teacher's key in {TEACHERS}."
        )


@register_algorithm("teacher_distillation")
class TeacherDistillation(PolicyGradient):
    """The policy-gradient step, with a loss against each row's teacher."""

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        settings = config.distillation
        self._loss = loss = settings.distillation_loss
        self.needs_signal = loss.use_task_rewards
        self._actor_loss = partial(
            teacher_loss, config=loss, actor=config.actor, correction=config.correction
        )
        self._routing = Routing(config)
        self._served = {
            name: served_teacher(settings, name, models.stop.check)
            for name, teacher in settings.teachers.items()
            if teacher.url and not config.trainer.val_only
        }
        self._vocabulary = _ids_with_text(self.actor.role)
        self._keys: dict[int, str | None] = {}
        """The key of each group that has an ended episode."""
        self._left: set[int] = set()
        """The groups that have left the buffer since the last step, trained on or not."""

    @classmethod
    def roles(cls, config: Config) -> Roles:
        """Add each teacher that has no server, with the reference model's sharding."""
        roles = super().roles(config)
        for name, teacher in config.distillation.teachers.items():
            if teacher.model_path and not teacher.url:
                roles[_role_name(name)] = Role(
                    "policy",
                    PolicyModelConfig(teacher.model_path, config.model.trust_remote_code),
                    config.ref.fsdp_config,
                    REFERENCE_KEYS._replace(path=f"{TEACHERS}.{name}.model_path"),
                    top_k=config.distillation.distillation_loss.top_k,
                )
        return roles

    @classmethod
    def findings(
        cls, config: Config, tokenizer: Tokenizer, rows: PromptSet | None, longest_wait_s: float
    ) -> Iterator[Finding]:
        settings, length = config.distillation, config.context_length
        if (top_k := settings.distillation_loss.top_k) > len(tokenizer.backend):
            raise UserError(f"{TEACHER_LOSS}.topk={top_k} exceeds the vocabulary. Lower it.")
        if rows:
            yield from Routing(config).findings(rows)
        wait_s = min(settings.requests.startup_timeout_s, longest_wait_s)
        for name, teacher in settings.teachers.items():
            if teacher.url:
                problems = teacher_problems(settings, name, tokenizer, length, wait_s)
            else:
                problems = _context_problems(cls.roles(config)[_role_name(name)], length)
            passed = f"{name} ({teacher.url or teacher.model_path}) suits the launch."
            try:
                yield from findings_for("teachers", problems, passed)
            except (UserError, StopError) as error:
                yield from failures_of("teachers", error)

    @classmethod
    def missing_columns(cls, config: Config, saved: Batch) -> Iterator[str]:
        yield from super().missing_columns(config, saved)
        routing = Routing(config)
        if not all(map(routing.teacher_of, _keys_in(saved))):
            yield f"rows whose {routing.column} is not stored, or is the key of no teacher"

    def source(self, setup: Setup, curricula: Curricula, start: Snapshot) -> Source:
        watched = {name: replace(own, watcher=self) for name, own in setup.environments.items()}
        return super().source(replace(setup, environments=watched), curricula, start)

    def episodes_ended(self, ended: Batch, examples: Mapping[int, Example]) -> None:
        """Let the served teachers start. During an update, the scheduler's thread calls this."""
        keys = [self._routing.key_of(examples[group_id]) for group_id in ended.groups.tolist()]
        self._keys.update(zip(ended.groups.tolist(), keys, strict=True))
        teachers = objects(list(map(self._routing.teacher_of, keys)))
        for name, model in self._served.items():
            model.begin(self._for_teachers(ended.where(teachers == name)))

    def group_left(self, group_id: int) -> None:
        self._left.add(group_id)

    def prepare(self, episodes: Batch, setup: Setup, meter: Meter) -> Batch:
        episodes = super().prepare(episodes, setup, meter)
        group_ids = episodes.groups.tolist()
        keys = objects([self._keys[group_id] for group_id in group_ids])
        # The batch's own groups stay in `_left`, so the next step frees what this one leaves.
        untrained = self._left.copy().difference(group_ids)
        self._left.difference_update(untrained)
        for model in self._served.values():
            model.cancel(untrained)
        for group_id in untrained:
            self._keys.pop(group_id, None)
        if self._routing.lone_teacher:
            return episodes
        return episodes.with_columns(extras=episodes.extras | {KEY_COLUMN: keys})

    def learn(self, batch: Batch, schedule: Schedule, meter: Meter) -> Batch | None:
        # The teachers come before any update, so that their outage leaves a step that can be saved.
        if schedule.step >= self._critic_warmup:
            with meter.time("teacher"), bar("teachers", recurs=True):
                batch = self._with_teachers(batch)
        learned = super().learn(batch, schedule, meter)
        for name in [name for name in meter if name.startswith(f"{ACTOR_ROLE}/{METRICS}")]:
            meter[name.removeprefix(f"{ACTOR_ROLE}/")] = meter.pop(name)
        return learned

    def rows_of_update(self, batch: Batch) -> tuple[Array, Array]:
        """A row has a gradient even where its advantages are zero."""
        return batch.trainable, batch.trainable

    def loss_inputs(self, batch: Batch) -> Batch:
        taught = {"listed_ids": batch.listed_ids, "teacher_log_probs": batch.teacher_log_probs}
        return super().loss_inputs(batch).with_columns(**taught)

    def _with_teachers(self, batch: Batch) -> Batch:
        teachers = objects(list(map(self._routing.teacher_of, _keys_in(batch))))
        # The servers go on while the workers compute, so they are waited for last.
        names = sorted(set(teachers), key=lambda name: (name in self._served, name))
        parts = [self._scored_by(name, batch.where(teachers == name)) for name in names]
        return batch.join(Batch.concat(parts), "listed_ids", "teacher_log_probs")

    def _scored_by(self, name: str, rows: Batch) -> Batch:
        teacher = self._served.get(name) or self.models[_role_name(name)]
        sent = self._for_teachers(rows)
        if self._loss.top_k:
            scored = teacher.forward(sent, teacher_log_probs="top_log_probs", listed_ids="top_ids")
            ids, log_probs = scored.listed_ids, scored.teacher_log_probs
        else:
            scored = teacher.forward(sent, teacher_log_probs="log_probs")
            ids, log_probs = rows.token_ids[:, None], scored.teacher_log_probs[:, None]
        is_shared = ids < self._vocabulary
        return scored.with_columns(
            listed_ids=np.where(is_shared, ids, 0).astype(np.int32),
            teacher_log_probs=np.where(is_shared, log_probs, -np.inf),
        )

    def _for_teachers(self, rows: Batch) -> Batch:
        """Return the rows' tokens, with id 0 for any that a teacher might be unable to read."""
        token_ids = np.where(rows.token_ids < self._vocabulary, rows.token_ids, 0)
        return rows.only().with_columns(token_ids=token_ids, kept_sets=None)


def _ids_with_text(student: Role) -> int:
    """Return the number below which an id is the same token to the student and its teachers.

    Models of one family pad their vocabulary to different sizes, and may sample the padding.
    """
    in_tokenizer = max(student.tokenizer().backend.get_vocab().values()) + 1
    return min(in_tokenizer, student.architecture().get_text_config().vocab_size)


def _role_name(teacher: str) -> str:
    return f"teacher.{teacher}"


def _keys_in(batch: Batch) -> list[str | None]:
    return list(batch.extras.get(KEY_COLUMN, [None] * len(batch)))


def _context_problems(role: Role, length: int) -> Iterator[str]:
    window = context_window(role.architecture().get_text_config())
    if window and window < length:
        yield (
            f"{role.keys.path} reads {window} tokens, and a prompt and a response may have "
            f"{length}. Lower data.max_response_length, or choose another teacher."
        )
