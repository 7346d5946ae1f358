"""Settings for reward functions, the reward model and the code sandbox."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.judge import JudgeConfig
from config.schema.keys import ACTOR
from config.schema.model import COMPILED_AS_THE_ACTOR, FrozenFsdpConfig, PolicyModelConfig
from config.schema.server import RequestConfig, ServedConfig


@dataclass(frozen=True)
class RewardFunctionConfig:
    """A user's reward function."""

    path: str | None = setting(None)
    """Python file with a reward function that replaces the built-in ones."""
    name: str = setting("compute_score")
    """Name of the reward function in that file."""
    reward_kwargs: dict[str, Any] = setting({})
    """Extra keyword arguments for the reward function."""
    prepend_prompt: bool = setting(False)
    """Put the prompt, as the chat template wrote it, in front of solution_str, as Logic-RL and
    Search-R1 expect."""


@dataclass(frozen=True)
class RewardManagerConfig:
    """The choice among verl's reward managers."""

    name: Literal["naive", "prime", "batch", "dapo", "gdpo"] = setting("naive")
    """Reward manager: batch calls the reward function once with lists, and only dapo allows the
    overlong penalty."""


@dataclass(frozen=True)
class OverlongConfig:
    """DAPO's soft penalty on overlong responses."""

    enable: bool = setting(False)
    """Apply DAPO's penalty on overlong responses."""
    len: int = setting(0, at_least=0)
    """Length of the buffer: the penalty grows linearly over this many tokens before
    max_resp_len."""
    penalty_factor: float = setting(1.0, at_least=0)
    """Size of the penalty at max_resp_len."""
    log: bool = setting(False)
    """Report the penalty as the reward fields overlong_reward and overlong."""


@dataclass(frozen=True)
class RewardKwargsConfig:
    """The arguments of the dapo reward manager."""

    max_resp_len: int = setting(1, at_least=1, follows="data.max_response_length")
    """Response length in tokens at which the overlong penalty reaches penalty_factor."""
    overlong_buffer_cfg: OverlongConfig = section(OverlongConfig)


@dataclass(frozen=True)
class RewardModelConfig(ServedConfig):
    """A sequence classifier that scores responses."""

    enable: bool = setting(False)
    """Use a reward model (a sequence classifier) for the rows whose reward_model.style is not
    rule."""
    model_path: str = setting("")
    """Reward model: a Hugging Face Hub id or a local folder."""
    weight: float = setting(1.0)
    """Weight of the reward model's score in the sum of rewards."""
    shift: float = setting(0.0)
    """Number that is added to the reward model's output, before it is scaled."""
    scale: float = setting(1.0)
    """Factor on the reward model's output, before it is clipped."""
    clip: list[float] = setting([])
    """Lowest and highest score of the reward model, such as [-5,5]; empty does not clip."""
    trust_remote_code: bool = setting(False)
    """Allow the Python code that ships with the reward model to run."""
    custom_chat_template: str | None = setting(None)
    """Jinja template text that replaces the chat template of the reward model's tokenizer."""
    max_length: int | None = setting(None, at_least=2)
    """Maximum input length in tokens; a longer input loses its middle. null uses the model's
    context length."""
    forward_micro_batch_size_per_gpu: int | None = setting(None, at_least=1)
    """Maximum sequences per micro-batch of the reward model, per device."""
    forward_max_token_len_per_gpu: int | None = setting(
        None, at_least=1, follows=f"{ACTOR}.ppo_max_token_len_per_gpu"
    )
    """Maximum tokens per micro-batch of the reward model, per device."""
    use_dynamic_bsz: bool = setting(False, follows=f"{ACTOR}.use_dynamic_bsz")
    """Size the reward model's micro-batches by tokens alone, ignoring the limit on sequences."""
    fsdp_config: FrozenFsdpConfig = section(FrozenFsdpConfig, **COMPILED_AS_THE_ACTOR)
    requests: RequestConfig = section(RequestConfig)

    @property
    def is_served(self) -> bool:
        """Whether a server runs the reward model, so that the workers do not load it."""
        return self.enable and bool(self.url)

    @property
    def changes_scores(self) -> bool:
        return bool(self.shift or self.scale != 1 or self.clip)

    @property
    def model(self) -> PolicyModelConfig:
        """The reward model's settings in the form that the model loader takes."""
        return PolicyModelConfig(
            self.model_path, self.trust_remote_code, custom_chat_template=self.custom_chat_template
        )


@dataclass(frozen=True)
class CodeConfig:
    """The limits of the sandbox in which the built-in code scorer runs generated programs."""

    enable: bool = setting(False)
    """Allow the built-in code scorer to execute code that the model wrote."""
    timeout_s: float = setting(6.0, above=0)
    """Timeout in seconds for one test case."""
    memory_mb: int = setting(1024, at_least=32)
    """Maximum address space of each of the program's processes, in MiB."""
    max_processes: int = setting(16, at_least=1)
    """Maximum number of the program's processes and threads."""
    max_output_bytes: int = setting(2**24, at_least=1)
    """Maximum size in bytes of the program's output, and of each file that it writes."""


@dataclass(frozen=True)
class RewardConfig:
    """The `reward` section: what scores the responses, and what happens when scoring fails."""

    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_kwargs: RewardKwargsConfig = section(RewardKwargsConfig)
    use_reward_loop: bool = setting(True)
    """When the reward function returns a plain number, also report it as acc, the main validation
    metric."""
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    functions: list[str] = setting([])
    """Several reward functions, each as file.py:name. The score is their weighted sum, and each
    gets a metric."""
    weights: list[float] = setting([])
    """Weight of each of those functions; empty gives each the weight 1."""
    rule_weight: float | None = setting(None)
    """Weight of the built-in scorer or of custom_reward_function. If it is set, the built-in scorer
    also counts beside a judge or an agent's score."""
    agent_weight: float = setting(1.0, at_least=0)
    """Weight of what an agent or environment gives, with its rewards for turns."""
    length_penalty: float = setting(0.0, at_least=0)
    """Amount that is taken from the score for each token that the model has sampled."""
    reward_model: RewardModelConfig = section(RewardModelConfig)
    judge: JudgeConfig = section(JudgeConfig)
    code_execution: CodeConfig = section(CodeConfig)
    num_workers: int | None = setting(None, at_least=1)
    """Number of processes that run the reward function; null is one per core, up to 8."""
    max_concurrent: int = setting(64, at_least=1)
    """Maximum concurrent calls of an async reward function."""
    timeout_s: float = setting(60.0, above=0)
    """Timeout in seconds for one call of the reward function."""
    startup_timeout_s: float = setting(300.0, above=0)
    """Timeout in seconds for importing the reward function's file."""
    failure_score: float | None = setting(None)
    """Score of an episode whose failure the policy may have caused; null is the run's lowest score,
    and at most 0."""
    max_failure_ratio: float = setting(0.5, at_least=0, at_most=1)
    """Fraction of a step's episodes that outages may cost. Above it, retries wait, and then the run
    saves and stops."""
    max_retries: int = setting(3, at_least=0)
    """Maximum retries of a failed reward call, and of an episode that has met an outage."""
    retry_wait_s: float = setting(5.0, at_least=0)
    """Seconds to wait before the first retry; each later retry waits 4 times as long as the one
    before."""

    def wait_before(self, retry: int) -> float:
        """Return the seconds to wait before a retry, of which the first is 0."""
        return self.retry_wait_s * 4.0**retry

    @property
    def named_weights(self) -> dict[str, float]:
        """The weight of each of `functions`, by the name of the field that holds its score."""
        named: dict[str, float] = {}
        weights = self.weights or [1.0] * len(self.functions)
        for entry, weight in zip(self.functions, weights, strict=True):
            name = entry.rpartition(":")[2]
            is_taken = name in ("score", "acc", *named)
            named[f"{name}_{len(named) + 1}" if is_taken else name] = weight
        return named

    @property
    def is_custom(self) -> bool:
        """Whether the user's functions take the place of the built-in scorers."""
        return bool(self.custom_reward_function.path or self.functions)

    @property
    def always_uses_rule(self) -> bool:
        """Whether the user has asked for the function. Otherwise it only stands in for others."""
        return self.is_custom or self.rule_weight is not None

    @property
    def judge_replaces_rule(self) -> bool:
        return self.judge.is_on and not self.always_uses_rule
