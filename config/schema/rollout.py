"""Settings for generation: sampling, the engine, tools and agent loops."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import section, setting
from config.schema.keys import ACTOR
from config.schema.training import LogProbPassConfig


@dataclass(frozen=True)
class SamplingConfig:
    """The sampling parameters of generation."""

    n: int = setting(1, at_least=1, at_most=65536)
    """Number of responses sampled per prompt."""
    temperature: float = setting(1.0, at_least=0)
    """Sampling temperature; 0 is greedy decoding."""
    top_p: float = setting(1.0, above=0, at_most=1)
    """Top-p (nucleus) sampling threshold; 1 turns it off."""
    top_k: int = setting(-1, at_least=-1)
    """Top-k sampling cutoff; -1 and 0 turn it off."""


@dataclass(frozen=True)
class EngineKwargsConfig:
    """Arguments that are passed through to the rollout engine."""

    vllm: dict[str, Any] = setting({})
    """Extra engine arguments for vLLM."""


@dataclass(frozen=True)
class MultiTurnConfig:
    """The tools and limits of multi-turn rollouts."""

    enable: bool = setting(False)
    """Run multi-turn rollouts, in which the model can call tools."""
    tool_config_path: str | None = setting(None)
    """YAML file that lists tool classes."""
    function_tool_path: str | None = setting(None)
    """Python file whose functions become tools."""
    mcp_config_path: str | None = setting(None)
    """JSON file that lists MCP servers under mcpServers, whose tools the model can call."""
    format: str | None = setting(None)
    """Format in which the model writes tool calls; null is the one that its chat template writes."""
    max_assistant_turns: int | None = setting(None, at_least=1)
    """Maximum number of assistant turns in an episode."""
    max_user_turns: int | None = setting(None, at_least=0)
    """Maximum number of tool and user turns between the assistant's turns."""
    max_parallel_calls: int = setting(1, at_least=1)
    """Maximum tool calls that are executed in one turn; further calls are dropped."""
    max_tool_response_length: int = setting(256, at_least=1)
    """Maximum length of a tool response in characters."""
    tool_response_truncate_side: Literal["keep_start", "keep_end", "middle", "left", "right"] = setting("middle")
    """Which part of an overlong tool response is kept; middle keeps both ends, left the start and right the end."""
    tool_timeout_s: float = setting(60.0, above=0)
    """Timeout in seconds for one tool call."""
    tool_processes: int = setting(2, at_least=1)
    """Number of processes that run tools, per engine replica."""


@dataclass(frozen=True)
class AgentConfig:
    """The agent that runs each episode."""

    default_agent_loop: Literal["single_turn_agent", "tool_agent"] | None = setting(None)
    """Agent loop for rows without an agent_name; null chooses tool_agent if multi_turn.enable is set."""
    command: str | None = setting(None)
    """Shell command that runs one episode, with the row on its standard input and the model behind OPENAI_BASE_URL."""
    path: str | None = setting(None)
    """Python file with an agent function or an environment class, which then runs every row."""
    name: str = setting("run")
    """Name of the function or class in that file."""
    openenv_url: str | None = setting(None)
    """URL of an OpenEnv server, which then runs every row."""
    timeout_s: float = setting(600.0, above=0)
    """Timeout in seconds for what an episode does between two generation calls."""
    max_processes: int | None = setting(None, at_least=1)
    """Maximum agents that run at once per engine replica; null is 256, or fewer if the node has little memory."""
    max_contexts: float = setting(8.0, at_least=1)
    """Maximum tokens in all branches of an episode, as a multiple of the context length."""
    host: str = setting("127.0.0.1")
    """Address on which the agents' endpoint listens; 0.0.0.0 opens it to other machines."""
    images: bool = setting(False)
    """Let tools, environments and agents show images to the model, even if the data has none."""
    keep_thinking: bool = setting(True)
    """Keep earlier thinking in the context; false lets the chat template drop it, which begins a branch."""

    @property
    def is_custom(self) -> bool:
        """Whether the user's own agent or environment runs the episodes."""
        return bool(self.command or self.path or self.openenv_url)


@dataclass(frozen=True)
class PartialConfig:
    """Partial rollouts, which carry unfinished groups over to the next step."""

    enable: bool = setting(False)
    """Use partial rollouts: stop generating once enough groups are complete, and resume the rest next step."""
    over_sampling: float = setting(1.5, above=1, at_most=2)
    """Number of groups in flight, as a multiple of the number that a step needs."""
    max_staleness: int = setting(2, at_least=1)
    """Maximum number of steps by which a group may be postponed."""


@dataclass(frozen=True)
class WeightTransferConfig:
    """The transfer of weights to devices that only generate."""

    update_weights_bucket_megabytes: int = setting(512, at_least=1)
    """Size in MiB of the buckets in which weights are sent. A larger tensor is sent by itself."""


@dataclass(frozen=True)
class RolloutConfig(SamplingConfig, LogProbPassConfig):
    """The `actor_rollout_ref.rollout` section: sampling, the engine, tools and agent loops."""

    temperature: float = setting(1.0, above=0)
    """Sampling temperature, which also scales the logits when log-probs are computed."""
    name: Literal["auto", "vllm", "hf"] = setting("auto")
    """Rollout engine: hf is the built-in engine, and auto chooses vLLM if it is installed for the device."""
    log_prob_use_dynamic_bsz: bool = setting(False, follows=f"{ACTOR}.use_dynamic_bsz")
    """Size the micro-batches for old log-probs by tokens alone, ignoring the limit on sequences."""
    max_model_len: int | None = setting(None, at_least=2)
    """Maximum tokens of prompt plus response; null is data.max_prompt_length + data.max_response_length."""
    ignore_eos: bool = setting(False)
    """Ignore end-of-sequence tokens and generate up to the length limit."""
    val_kwargs: SamplingConfig = section(SamplingConfig, temperature={"default": 0.0})
    nnodes: int = setting(0, at_least=0)
    """Number of nodes with devices that only generate. In separate_async mode, the default is 1."""
    n_gpus_per_node: int | None = setting(None, at_least=1, follows="trainer.n_gpus_per_node")
    """Number of devices that only generate on each of those nodes, in addition to the trainer's."""
    checkpoint_engine: WeightTransferConfig = section(WeightTransferConfig)
    tensor_model_parallel_size: int = setting(1, at_least=1)
    """Tensor parallel size: the number of devices per vLLM replica."""
    expert_parallel_size: int = setting(1, at_least=1)
    """Let a vLLM replica divide its experts among its devices, not split each; 1 or tensor_model_parallel_size."""
    quantization: Literal["fp8"] | None = setting(None)
    """Let vLLM sample from weights in fp8, with importance weights on. It needs a GPU, and has never run on one."""
    gpu_memory_utilization: float | None = setting(None, above=0, at_most=1)
    """Fraction of each GPU's memory that the engine uses while it generates; null lets the memory planner choose."""
    max_num_seqs: int = setting(256, at_least=1)
    """Maximum concurrent sequences per engine replica."""
    max_num_batched_tokens: int = setting(8192, at_least=1)
    """Maximum tokens per forward pass of an engine replica."""
    enforce_eager: bool = setting(False)
    """Run vLLM without compilation and CUDA graphs. On a CPU it always runs that way."""
    enable_chunked_prefill: bool = setting(True)
    """Let vLLM prefill long prompts in chunks. On a CPU it never does."""
    enable_prefix_caching: bool = setting(True)
    """Let the engine reuse the KV cache of a shared prefix."""
    free_cache_engine: bool = setting(True)
    """Put the engine to sleep during training, which frees its memory."""
    keep_kv_cache: bool = setting(True)
    """Let running requests keep their KV cache when the weights change, unless the engine sleeps."""
    engine_kwargs: EngineKwargsConfig = section(EngineKwargsConfig)
    dynamic_dispatch: bool = setting(False)
    """Send groups to engine replicas as they have capacity, instead of splitting the batch in advance."""
    partial: PartialConfig = section(PartialConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)

    @property
    def devices(self) -> int:
        """The number of devices that only generate."""
        return self.nnodes * (self.n_gpus_per_node or 1)

    @property
    def has_agents(self) -> bool:
        """Whether episodes run in an agent loop: the built-in tool loop or the user's own."""
        return self.multi_turn.enable or self.agent.default_agent_loop == "tool_agent" or self.agent.is_custom

    @property
    def has_tools(self) -> bool:
        """Whether there is an agent loop with tools to call."""
        tools = self.multi_turn
        return self.has_agents and bool(tools.tool_config_path or tools.function_tool_path or tools.mcp_config_path)
