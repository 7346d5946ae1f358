"""Settings of generation: sampling, the engine, tools and agent loops."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.keys import ACTOR
from config.schema.training import LogProbPassConfig


@dataclass(frozen=True)
class SamplingConfig:
    n: int = setting(1, "Responses per prompt", at_least=1, at_most=65536)
    temperature: float = setting(1.0, "Sampling temperature; 0 is greedy", at_least=0)
    top_p: float = setting(1.0, "Nucleus cut; 1 is off", above=0, at_most=1)
    top_k: int = setting(-1, "Top-k cut; -1 and 0 are off", at_least=-1)


@dataclass(frozen=True)
class EngineKwargsConfig:
    vllm: dict[str, Any] = setting({}, "Further arguments for vLLM's engine")


@dataclass(frozen=True)
class MultiTurnConfig:
    enable: bool = setting(False, "Let the model call tools")
    tool_config_path: str | None = setting(None, "YAML file that lists tool classes")
    function_tool_path: str | None = setting(None, "Python file whose functions are tools")
    format: str = setting("hermes", "The form in which the model writes its calls")
    max_assistant_turns: int | None = setting(None, "Limit on the model's turns", at_least=1)
    max_user_turns: int | None = setting(None, "Limit on the turns of tools and users between them", at_least=0)
    max_parallel_calls: int = setting(1, "Calls that are run in one turn; the rest are dropped", at_least=1)
    max_tool_response_length: int = setting(256, "Limit on a tool's output in characters", at_least=1)
    tool_response_truncate_side: Literal["left", "right", "middle"] = setting(
        "middle", "Which part of a longer output is kept; middle keeps both ends"
    )
    tool_timeout_s: float = setting(60.0, "Seconds that one call may take", above=0)
    tool_processes: int = setting(2, "Processes that run tools, per engine replica", at_least=1)


@dataclass(frozen=True)
class AgentConfig:
    default_agent_loop: Literal["single_turn_agent", "tool_agent"] | None = setting(
        None, "For rows without an agent_name; null is tool_agent with multi_turn.enable"
    )
    path: str | None = setting(None, "Python file with an agent loop of your own, which then runs every row")
    name: str = setting("run", "Name of that async function")
    timeout_s: float = setting(600.0, "Seconds that an episode may spend between two generations", above=0)


@dataclass(frozen=True)
class PartialConfig:
    enable: bool = setting(False, "Stop generating once enough groups are complete, and continue the rest next step")
    over_sampling: float = setting(1.5, "Groups in flight, as a multiple of those a step needs", above=1, at_most=2)
    max_staleness: int = setting(2, "Steps by which a group may be put off", at_least=1)


@dataclass(frozen=True)
class RolloutConfig(SamplingConfig, LogProbPassConfig):
    name: Literal["auto", "vllm", "hf"] = setting(
        "auto", "The engine: hf is the built-in one, and auto is vLLM where its build for the device is installed"
    )
    log_prob_use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences", follows=f"{ACTOR}.use_dynamic_bsz")
    max_model_len: int | None = setting(
        None, "Limit on prompt plus response in tokens; null is both limits' sum", at_least=2
    )
    ignore_eos: bool = setting(False, "Generate up to the length limit, past end-of-sequence tokens")
    val_kwargs: SamplingConfig = section(SamplingConfig, temperature={"default": 0.0})
    tensor_model_parallel_size: int = setting(1, "Devices per vLLM replica", at_least=1)
    gpu_memory_utilization: float | None = setting(
        None, "The engine's share of each GPU while it generates; null is planned", above=0, at_most=1
    )
    max_num_seqs: int = setting(256, "Sequences in flight per replica", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Tokens per forward pass of an engine replica", at_least=1)
    enforce_eager: bool = setting(False, "Run vLLM without compilation and CUDA graphs; always so on a CPU")
    enable_chunked_prefill: bool = setting(True, "Let vLLM split long prompts over steps; never on a CPU")
    enable_prefix_caching: bool = setting(True, "Let vLLM compute a shared prefix once")
    free_cache_engine: bool = setting(True, "Free the engine's memory while the models train")
    engine_kwargs: EngineKwargsConfig = section(EngineKwargsConfig)
    dynamic_dispatch: bool = setting(False, "Hand groups to replicas as they have room, and not in fixed shares")
    partial: PartialConfig = section(PartialConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)

    @property
    def has_agents(self) -> bool:
        return self.multi_turn.enable or self.agent.default_agent_loop == "tool_agent" or bool(self.agent.path)

    @property
    def has_tools(self) -> bool:
        return self.has_agents and bool(self.multi_turn.tool_config_path or self.multi_turn.function_tool_path)
