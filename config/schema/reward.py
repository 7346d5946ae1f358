"""Settings of scoring."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.keys import ACTOR
from config.schema.model import COMPILED_AS_THE_ACTOR, FrozenFsdpConfig, PolicyModelConfig


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = setting(None, "Python file whose function replaces the built-in scorers")
    name: str = setting("compute_score", "Name of that function")
    reward_kwargs: dict[str, Any] = setting({}, "Further keyword arguments for it")


@dataclass(frozen=True)
class RewardManagerConfig:
    name: Literal["naive", "prime", "batch", "dapo"] = setting(
        "naive", "batch calls the function once with lists, and dapo allows the overlong penalty"
    )


@dataclass(frozen=True)
class OverlongConfig:
    enable: bool = setting(False, "DAPO's penalty on long responses")
    len: int = setting(0, "Tokens before max_resp_len over which it grows", at_least=0)
    penalty_factor: float = setting(1.0, "The penalty at max_resp_len", at_least=0)
    log: bool = setting(False, "Report it as the fields overlong_reward and overlong")


@dataclass(frozen=True)
class ManagerArgumentsConfig:
    max_resp_len: int = setting(
        1, "Tokens at which the penalty is full", at_least=1, follows="data.max_response_length"
    )
    overlong_buffer_cfg: OverlongConfig = section(OverlongConfig)


@dataclass(frozen=True)
class RewardModelConfig:
    enable: bool = setting(False, "Score with a sequence classifier the rows whose reward_model.style is not rule")
    model_path: str = setting("", "That classifier: a hub id or a folder")
    trust_remote_code: bool = setting(False, "Run Python code that ships with it")
    custom_chat_template: str | None = setting(None, "Jinja text that replaces its tokenizer's chat template")
    max_length: int | None = setting(
        None, "Limit on its input in tokens, past which the middle is cut; null is its context", at_least=2
    )
    forward_micro_batch_size_per_gpu: int | None = setting(None, "Cap on sequences per pass, per device", at_least=1)
    forward_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per pass, per device", at_least=1, follows=f"{ACTOR}.ppo_max_token_len_per_gpu"
    )
    use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences", follows=f"{ACTOR}.use_dynamic_bsz")
    fsdp_config: FrozenFsdpConfig = section(FrozenFsdpConfig, **COMPILED_AS_THE_ACTOR)

    @property
    def model(self) -> PolicyModelConfig:
        return PolicyModelConfig(
            self.model_path, self.trust_remote_code, custom_chat_template=self.custom_chat_template
        )


@dataclass(frozen=True)
class CodeConfig:
    enable: bool = setting(False, "Let the built-in code scorer run what the model writes")
    timeout_s: float = setting(6.0, "Seconds for one test", above=0)
    memory_mb: int = setting(1024, "Address space of each of its processes, in MiB", at_least=32)
    max_processes: int = setting(16, "Its processes and threads", at_least=1)
    max_output_bytes: int = setting(2**24, "Limit on its output, and on each file that it writes", at_least=1)


@dataclass(frozen=True)
class RewardConfig:
    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_kwargs: ManagerArgumentsConfig = section(ManagerArgumentsConfig)
    use_reward_loop: bool = setting(True, "Also report a bare score as acc, which names the headline metric")
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    reward_model: RewardModelConfig = section(RewardModelConfig)
    code_execution: CodeConfig = section(CodeConfig)
    num_workers: int | None = setting(None, "Processes that score; null is the cores, up to 8", at_least=1)
    max_concurrent: int = setting(64, "Calls of an async function in flight at once", at_least=1)
    timeout_s: float = setting(60.0, "Seconds that one call may take", above=0)
    startup_timeout_s: float = setting(300.0, "Seconds that importing the reward file may take", above=0)
    failure_score: float | None = setting(None, "Score of a call that failed; null leaves the sample out")
    max_failure_ratio: float = setting(
        0.5, "Share of failed calls above which a batch is retried", at_least=0, at_most=1
    )
    max_retries: int = setting(3, "Retries of such a batch before the run saves and stops", at_least=0)
    retry_wait_s: float = setting(
        5.0, "Seconds before the first retry; each later one waits 4 times as long", at_least=0
    )
