"""Build a run's agents and tools in a worker's agent service.

Nothing that this imports may need torch.
"""

import functools
import math
import sys
from pathlib import Path

from config.schema import Config, DataConfig
from config.secrets import remember, remembered
from rollout.chat.conversation import AgentContext
from rollout.chat.encoding import ChatEncoder, ImageEncoder
from rollout.chat.template import format_of, written_call
from rollout.chat.tool_formats import tool_parsers
from rollout.environments.runner import Agents, CustomAgent
from rollout.environments.service.client import ServiceSettings
from rollout.environments.tools.client import Schemas, ToolClient
from rollout.tokenizer import Tokenizer
from tandem_internal.machine import usable_memory
from trainer.plugins import load_plugins

# A model whose template writes no calls has learnt a format from its system prompt or in SFT,
# usually this one.
DEFAULT_FORMAT = "hermes"
# By default, agents may take this share of a node's memory if each needs about as much as Python
# with a client does.
AGENTS_MEMORY_FRACTION, BYTES_PER_AGENT, MOST_AGENTS = 0.25, 2**26, 256


def service_settings(
    config: Config, schemas: Schemas | None, replicas_per_node: float = 1
) -> ServiceSettings:
    """Return what a worker needs to start the agent service of this run."""
    build = functools.partial(build_agents, config, schemas, replicas_per_node, remembered())
    needs_torch = config.has_images or bool(config.trainer.plugins)
    timeout_s = config.trainer.stall_timeout_s + config.reward.startup_timeout_s
    return ServiceSettings(build, needs_torch, timeout_s)


def build_agents(
    config: Config,
    schemas: Schemas | None,
    replicas_per_node: float,
    secrets: list[str],
    folder: Path,
) -> Agents:
    """Start the tools, the user's agent and the thread that serves them.

    `folder` holds the model's tokenizer.
    """
    for secret in secrets:  # A tool's error is shown to the model, and may quote one.
        remember(secret)
    if config.trainer.plugins:  # They may register a tool parser, or how a model takes images.
        load_plugins(config.trainer.plugins, config.plugins)
    limits, agent, data = config.rollout.multi_turn, config.rollout.agent, config.data
    tokenizer, timeout_s = Tokenizer(folder, config.model), config.reward.startup_timeout_s
    variables = data.apply_chat_template_kwargs
    call = None if limits.format else written_call(tokenizer, variables)
    parser = tool_parsers()[limits.format or (call and format_of(call)) or DEFAULT_FORMAT]
    images = _image_encoder(tokenizer, data) if config.has_images else None
    context = AgentContext(
        ChatEncoder(tokenizer, variables, images),
        parser,
        limits,
        schemas or [],
        data.system_prompt,
        agent.keep_thinking,
        agent.max_contexts,
    )
    user_agent: CustomAgent | None = None
    most_at_once = sys.maxsize
    if agent.is_custom:
        # Only these runs should import the web server.
        from rollout.environments.agents.user_agent import UserAgent
        from rollout.environments.verifiers.agent import VerifiersAgent
        from rollout.environments.workspaces.agent import WorkspaceAgent

        memory = AGENTS_MEMORY_FRACTION * usable_memory() / max(1, replicas_per_node)
        if agent.verifiers.name:
            user_agent = VerifiersAgent(agent, timeout_s)
        else:
            kind = WorkspaceAgent if agent.workspace.enable else UserAgent
            user_agent = kind(agent, timeout_s, config.reward.is_custom)
        most_at_once = agent.max_processes or min(MOST_AGENTS, math.ceil(memory / BYTES_PER_AGENT))
    tools = ToolClient(limits, timeout_s, agent.pass_env)
    return Agents(context, tools, user_agent, agent.timeout_s, most_at_once, config.reward)


def _image_encoder(tokenizer: Tokenizer, data: DataConfig) -> ImageEncoder | None:
    # Only a service that processes images is sure to have torch, which the modules for data may
    # import.
    from trainer.data.image_processing import ImageProcessing
    from trainer.episodes.agent_images import AgentImages

    processing = ImageProcessing.of(tokenizer, data)
    return AgentImages(processing, tokenizer, data) if processing else None
