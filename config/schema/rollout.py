"""Settings for generation: sampling, the engine, tools and agent loops."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.agent import AgentConfig
from config.schema.fields import section, setting
from config.schema.keys import ACTOR
from config.schema.multi_turn import MultiTurnConfig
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

    @property
    def is_truncated(self) -> bool:
        """Whether top-p or top-k keeps some tokens from being sampled."""
        return self.top_p < 1 or self.top_k > 0


@dataclass(frozen=True)
class EngineKwargsConfig:
    """Arguments that are passed through to the rollout engine."""

    vllm: dict[str, Any] = setting({})
    """Extra engine arguments for vLLM."""


@dataclass(frozen=True)
class PartialConfig:
    """Partial rollouts, which carry unfinished groups over to the next step."""

    enable: bool = setting(False)
    """Use partial rollouts: stop generating once enough groups are complete, and resume the rest
    next step."""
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
    """Rollout engine: hf is the built-in engine, and auto chooses vLLM if it is installed for the
    device."""
    log_prob_use_dynamic_bsz: bool = setting(False, follows=f"{ACTOR}.use_dynamic_bsz")
    """Size the micro-batches for old log-probs by tokens alone, ignoring the limit on sequences."""
    max_model_len: int | None = setting(None, at_least=2)
    """Maximum tokens of prompt plus response; null is data.max_prompt_length +
    data.max_response_length."""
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
    """Let a vLLM replica divide its experts among its devices, not split each; 1 or
    tensor_model_parallel_size."""
    quantization: Literal["fp8"] | None = setting(None)
    """Let vLLM sample from weights in fp8, with importance weights on. It needs a GPU."""
    gpu_memory_utilization: float | None = setting(None, above=0, at_most=1)
    """Fraction of each GPU's memory that the engine uses while it generates; null lets the memory
    planner choose."""
    max_num_seqs: int = setting(256, at_least=1)
    """Maximum concurrent sequences per engine replica."""
    max_concurrent_episodes: int | None = setting(None, at_least=1)
    """Maximum episodes that are under way at once, over all engine replicas and at least one on
    each; null is no bound."""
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
    """Let running requests keep their KV cache when the weights change, unless the engine
    sleeps."""
    engine_kwargs: EngineKwargsConfig = section(EngineKwargsConfig)
    dynamic_dispatch: bool = setting(False)
    """Send groups to engine replicas as they have capacity, instead of splitting the batch in
    advance."""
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
        return (
            self.multi_turn.enable
            or self.agent.default_agent_loop == "tool_agent"
            or self.agent.is_custom
        )

    @property
    def has_tools(self) -> bool:
        """Whether there is an agent loop with tools to call."""
        tools = self.multi_turn
        return self.has_agents and bool(
            tools.tool_config_path or tools.function_tool_path or tools.mcp_config_path
        )
