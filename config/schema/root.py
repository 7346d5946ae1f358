"""`Config`, the root of all sections, with the values that derive from several of them."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

from config.errors import UserError, raise_problems, suggestion
from config.schema.algorithm import AlgorithmConfig, RolloutCorrectionConfig
from config.schema.data import DataConfig
from config.schema.distillation import DistillationConfig
from config.schema.environments import ENVIRONMENTS, WEIGHT, Membership, Share, split_key
from config.schema.fields import field_values, section, setting, settings_of
from config.schema.keys import ACTOR, ROLLOUT
from config.schema.library_tasks import NAME_KEY, verifiers_name
from config.schema.model import PolicyModelConfig
from config.schema.modes import Mode
from config.schema.preference import PreferenceConfig
from config.schema.reward import RewardConfig
from config.schema.rollout import RolloutConfig
from config.schema.serve import ServeConfig
from config.schema.session import SessionConfig
from config.schema.teachers import TeachersConfig
from config.schema.trainer import ProfilerConfig, RayConfig, TrainerConfig
from config.schema.training import ActorConfig, CriticConfig, RefConfig

_CRITIC_FOLLOWS = (
    "ppo_mini_batch_size",
    "ppo_max_token_len_per_gpu",
    "ppo_epochs",
    "loss_agg_mode",
    "use_dynamic_bsz",
    "shuffle",
)
"""The critic's settings that default to the actor's values."""
_METADATA = ("supervised", "has_images", "given", "accepted", "variables", "membership")
"""The fields of `Config` that are not settings."""
_WIDEST = {
    "data.max_prompt_length": max,
    "data.max_response_length": max,
    f"{ROLLOUT}.top_k": max,
    f"{ROLLOUT}.top_p": min,
    f"{ROLLOUT}.agent.timeout_s": max,
}


@dataclass(frozen=True)
class ActorRolloutRefConfig:
    """The `actor_rollout_ref` section: the policy model and its three roles."""

    model: PolicyModelConfig = section(PolicyModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: RefConfig = section(RefConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    nccl_timeout: float = setting(1800.0, above=0)
    """Timeout in seconds for a collective operation between ranks."""


@dataclass(frozen=True, init=False)
class Config:
    """All the settings of a run, each validated against its type and bounds.

    `config.load` makes one from a command line, and `with_values` makes a changed copy. There is no
    `Config()`, because only the loader resolves the defaults that depend on other settings.
    """

    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    critic: CriticConfig = section(
        CriticConfig, **{name: {"follows": f"{ACTOR}.{name}"} for name in _CRITIC_FOLLOWS}
    )
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    reward: RewardConfig = section(RewardConfig)
    preference: PreferenceConfig = section(PreferenceConfig)
    distillation: TeachersConfig = section(TeachersConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    session: SessionConfig = section(SessionConfig)
    serve: ServeConfig = section(ServeConfig)
    global_profiler: ProfilerConfig = section(ProfilerConfig)
    ray_kwargs: RayConfig = section(RayConfig)
    environments: dict[str, Any] = setting({})
    """Several environments in one run, as environments.<name>.weight and, for what each sets for
    itself, environments.<name>.<key of a run>."""
    plugins: dict[str, Any] = setting({})
    """The settings that plugins have registered, as plugins.<name>.<setting>."""
    supervised: bool = field(init=False)
    """Whether the run learns from given rows, as SFT does, and samples nothing."""
    has_images: bool = field(init=False)
    """Whether a row may have images. It is true until the data has been read."""
    given: dict[str, str] = field(init=False)
    """The keys that the user set, from the current name of each to the user's spelling."""
    accepted: dict[str, str] = field(init=False)
    """The user's keys that are not settings, each with the reason why it cannot affect the run."""
    variables: list[str] = field(init=False)
    """The environment variables from which the user's values were taken."""
    membership: Membership = field(init=False)
    """In the config of one of several environments, its name and its share."""

    def __init__(self, values: dict[str, Any], base: "Config | None") -> None:
        """Validate `values`, by dotted key, and take the rest from `base`.

        A `UserError` lists every problem.

        Without a `base`, `values` must hold every setting, and also the fields that are no
        settings.
        """
        merged = {key: base.value(key) for key in (*SETTINGS, *_METADATA)} if base else {}
        merged |= values
        problems: list[str] = []
        for key, value in values.items():
            if key in SETTINGS:
                try:
                    merged[key] = SETTINGS[key].validate(value, merged["given"].get(key, key))
                except UserError as error:
                    problems += error.problems
            elif (name := split_key(key)[0]) in merged[ENVIRONMENTS]:
                own = merged[ENVIRONMENTS][name] | {split_key(key)[1]: value}
                merged[ENVIRONMENTS] = merged[ENVIRONMENTS] | {name: own}
            elif entry := entry_setting(key):
                mapping, name, setting_name = entry
                changed = replace(merged[mapping][name], **{setting_name: value})
                merged[mapping] = SETTINGS[mapping].validate(
                    merged[mapping] | {name: changed}, mapping
                )
            elif key not in _METADATA:
                problems.append(f"Unknown key {key}.{suggestion(key, SETTINGS)}")
        raise_problems(problems)
        entries = [*merged["data.train_files"], *merged["data.val_files"]]
        merged[NAME_KEY] = next(filter(None, map(verifiers_name, entries)), None)
        # A frozen dataclass refuses ordinary assignment.
        vars(self).update(field_values(Config, merged))

    def value(self, key: str) -> Any:
        """Return the setting or section with this dotted key."""
        name, own_key = split_key(key)
        return reduce(_part_of, own_key.split("."), self.by_environment[name] if name else self)

    def with_values(self, values: dict[str, Any]) -> "Config":
        """Return a validated copy with these values, by dotted key.

        Settings that follow them keep their values.
        """
        return Config(values, base=self)

    @cached_property
    def by_environment(self) -> dict[str, "Config"]:
        """Each environment's settings as those of a run. A run of one is its own, with no name."""
        if not self.environments:
            return {"": self}
        plain = {name: self._plain_environment(name) for name in self.environments}
        weights = tuple(
            self.environments[name][WEIGHT] if own.data.train_files else 0
            for name, own in plain.items()
        )
        files = tuple(
            (name, (*own.data.train_files, *own.data.val_files)) for name, own in plain.items()
        )
        any_validates = any(own.validates for own in plain.values())
        return {
            name: own.with_values(
                {"membership": Membership(name, Share(weights, index), files, any_validates)}
            )
            for index, (name, own) in enumerate(plain.items())
        }

    def _plain_environment(self, name: str) -> "Config":
        values = {key: value for key, value in self.environments[name].items() if key != WEIGHT}
        given = {
            split_key(key)[1]: spelling
            for key, spelling in self.given.items()
            if split_key(key)[0] in ("", name)
        }
        return self.with_values(values | {ENVIRONMENTS: {}, "given": given})

    @cached_property
    def widest(self) -> "Config":
        """The run with the largest limits of any environment, which the workers must hold."""
        if not self.environments:
            return self
        members = list(self.by_environment.values())
        trained = [own for own in members if own.trains] or members
        limits = {key: most(own.value(key) for own in members) for key, most in _WIDEST.items()}
        limits[f"{ROLLOUT}.n"] = max(own.rollout.n for own in trained)
        length = {f"{ROLLOUT}.max_model_len": self.context_length}
        return self.with_values(limits | length | {ENVIRONMENTS: {}})

    @property
    def trains(self) -> bool:
        """Whether the run, or this one of its environments, draws training rows."""
        return not self.trainer.val_only and self.membership.share.fraction > 0

    @property
    def validates(self) -> bool:
        return any(
            own.data.val_files or own.data.val_fraction for own in self.by_environment.values()
        )

    @property
    def has_several_temperatures(self) -> bool:
        """Whether an environment trains at another temperature than the run's."""
        return any(
            own.trains and own.rollout.temperature != self.rollout.temperature
            for own in self.by_environment.values()
        )

    @property
    def model(self) -> PolicyModelConfig:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> ActorConfig:
        return self.actor_rollout_ref.actor

    @property
    def ref(self) -> RefConfig:
        return self.actor_rollout_ref.ref

    @property
    def rollout(self) -> RolloutConfig:
        return self.actor_rollout_ref.rollout

    @property
    def correction(self) -> RolloutCorrectionConfig:
        return self.algorithm.rollout_correction

    @property
    def algorithm_name(self) -> str:
        """The registered name of the run's algorithm. The command or the loss may choose it."""
        if self.supervised:
            return "kto" if self.preference.reads_labels else self.algorithm.name or "sft"
        if self.distillation.enabled:
            return "teacher_distillation"
        return self.algorithm.name or ("distillation" if self.sdpo else "policy_gradient")

    @property
    def reads_pairs(self) -> bool:
        """Whether the rows hold preferences."""
        return self.supervised and self.algorithm_name != "sft"

    @property
    def trains_reward_model(self) -> bool:
        return self.supervised and self.algorithm_name == "rm"

    @property
    def trains_on_images(self) -> bool:
        """Whether the algorithm takes rows with images. A teacher's prompts cannot hold any."""
        return not (self.sdpo or self.distillation.enabled)

    @property
    def reads_advantages(self) -> bool:
        """Whether the estimator's work is used. A plugin's algorithm may use it."""
        return not (self.supervised or self.sdpo or self.distillation.replaces_rewards)

    @property
    def has_own_judge(self) -> bool:
        """Whether a function, a judge, an agent or a teacher scores a row with no ground truth."""
        has_teacher = bool(self.sdpo and self.sdpo.teacher_path)
        has_teacher |= self.distillation.replaces_rewards
        has_reward = self.reward.is_custom or self.reward.judge.is_on
        return has_reward or self.rollout.agent.is_custom or has_teacher

    @property
    def sdpo(self) -> DistillationConfig | None:
        """SDPO's settings, or None if the policy loss is not SDPO."""
        return self.actor.self_distillation if self.actor.policy_loss.loss_mode == "sdpo" else None

    @property
    def context_length(self) -> int:
        """The maximum length of a sequence in tokens, prompt and response together."""
        if self.supervised:
            return self.data.max_length
        if self.environments:
            return max(own.context_length for own in self.by_environment.values())
        total = self.data.max_prompt_length + self.data.max_response_length
        return min(total, self.rollout.max_model_len or total)

    @property
    def needs_engine(self) -> bool:
        """Whether the run generates responses, which SFT and a replay do not."""
        return not (self.supervised or self.trainer.replay_episodes)

    @property
    def has_separate_engines(self) -> bool:
        """Whether the engines have devices of their own."""
        return self.needs_engine and self.trainer.v1.trainer_mode == "separate_async"

    @property
    def has_colocated_engines(self) -> bool:
        """Whether the engines share the devices of the models."""
        return self.needs_engine and not self.has_separate_engines

    @property
    def mode(self) -> Mode:
        """How generation and training take turns."""
        drops_groups = bool(self.algorithm.filter_key)
        return Mode(self.trainer.v1, self.rollout, self.data, drops_groups, self.membership.share)


SETTINGS = dict(settings_of(Config))
"""The declaration of every setting, by dotted key."""


def entry_setting(key: str) -> tuple[str, str, str] | None:
    """Split the key of a setting within a mapping of sections: the mapping, entry and setting."""
    rest, _, setting_name = key.rpartition(".")
    mapping, _, name = rest.rpartition(".")
    is_declared = mapping in SETTINGS and setting_name in SETTINGS[mapping].entry_settings
    return (mapping, name, setting_name) if is_declared else None


def _part_of(parent: Any, name: str) -> Any:
    return parent[name] if isinstance(parent, dict) else getattr(parent, name)
