"""The main loop of a tool process, which runs many calls at a time.

A model can control it, so all messages but the first that it gets are JSON.
"""

import asyncio
import json
import os
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any

from config.errors import UserError, printable
from config.failures import is_outage
from config.user_code import accepted_arguments, user_imports_first
from reward.verl_imports import stand_in_for_verl
from rollout.chat.tool_values import OUTAGE, Outcome, describe_error, text_and_images
from rollout.environments.tool_errors import DOUBT, is_certain_outage, is_tool_outage
from rollout.environments.tools.files import KEY, ToolSources
from rollout.environments.tools.loading import function_tools, listed_tools
from rollout.environments.tools.mcp_servers import LostSessionError, mcp_tools
from tandem_internal.channel import Channel
from tandem_internal.json_values import to_json_value
from tandem_internal.tool_classes import BaseTool

MAX_MESSAGE_BYTES = 2**28
LONGEST_SECRET = 2**13
"""This much more text is sent than is shown, since a secret that is cut could not be hidden."""
LOST = "lost"
"""The fault of a call whose process or MCP session has ended, while no one is blamed for that."""
UNSENT = "unsent"
"""The fault of a call that was not made, since its MCP session had been lost before."""
SUSPECTED = "suspected"
"""The fault of a call whose error looks like an outage, but may be due to its arguments."""
THREADS = 256
"""The threads for tools that are not async. They mostly wait, so there are many."""


def serve(channel: Channel) -> None:
    """Load the tools, report their schemas or why they cannot be loaded, and then answer calls."""
    asyncio.run(_serve(channel, channel.receive()))


async def _serve(channel: Channel, sources: ToolSources) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    await channel.move_to_event_loop()
    kept = sources.config.max_tool_response_length + LONGEST_SECRET
    stand_in_for_verl()
    episodes: dict[str, SimpleNamespace] = {}

    async def answer(
        call_id: int, name: str, arguments: dict[str, Any], episode: dict[str, Any]
    ) -> None:
        # An episode's calls in this process share one object, so its fields may hold anything.
        # The caller's plain copy of them serves only if the episode's earlier process was replaced.
        fresh = SimpleNamespace(extra_fields=episode.pop("extra_fields"), metrics={})
        agent_data = episodes.setdefault(episode["request_id"], fresh)
        vars(agent_data).update(episode)
        outcome = await _call(tools[name], arguments, agent_data)
        if len(outcome.text) > 2 * kept:  # The conversation reads no more than this of either end.
            outcome = outcome._replace(text=outcome.text[:kept] + outcome.text[-kept:])
        channel.send_json([call_id, *outcome._replace(fields=_as_plain(agent_data.extra_fields))])

    async with AsyncExitStack() as resources:
        try:
            tools = await _load(sources, resources)
            schemas = [tool.tool_schema.model_dump(exclude_none=True) for tool in tools.values()]
            unrepeatable = [
                name for name in tools if not getattr(tools[name], "is_repeatable", True)
            ]
            channel.send_json([schemas, unrepeatable])
        except UserError as error:
            channel.send_json(str(error))
        running: set[asyncio.Task[None]] = set()
        try:
            while text := await channel.next_json(MAX_MESSAGE_BYTES):
                if isinstance(message := json.loads(text), str):  # This episode has ended.
                    episodes.pop(message, None)
                    continue
                task = asyncio.create_task(answer(*message))
                running.add(task)  # The event loop holds only a weak reference to a task.
                task.add_done_callback(running.discard)
        except asyncio.CancelledError:
            # MCP's client does this when it loses a server. Ending in good order would wait for the
            # tools' threads.
            os._exit(1)


async def _load(sources: ToolSources, resources: AsyncExitStack) -> dict[str, BaseTool]:
    config = sources.config
    loaded: list[BaseTool] = []
    if config.tool_config_path:
        file = resources.enter_context(user_imports_first(config.tool_config_path))
        loaded += listed_tools(file, sources.classes)
    if config.function_tool_path:
        file = resources.enter_context(user_imports_first(config.function_tool_path))
        loaded += function_tools(file)
    if config.mcp_config_path:
        loaded += await mcp_tools(sources.servers, config.mcp_config_path, resources)
    tools = {tool.name: tool for tool in loaded}
    if not loaded or len(tools) < len(loaded):
        names = ", ".join(tool.name for tool in loaded) or "none"
        raise UserError(
            f"{KEY} needs at least one tool, each with a distinct name, and has: {names}."
        )
    return tools


def _as_plain(fields: Any) -> dict[str, Any]:
    """Copy an episode's fields for its reward function, unless they contain themselves."""
    try:
        return dict(to_json_value(fields))
    except (RecursionError, TypeError, ValueError):
        return {}


@cache  # Reading a signature takes as long as the rest of a call.
def _taken(method: Any, name: str) -> list[str]:
    """Return the name, if the method takes such an argument."""
    return list(accepted_arguments(method, {name: None}))


async def _call(tool: Any, arguments: dict[str, Any], agent_data: Any) -> Outcome:
    """Run a tool. As in verl, an instance is created and released for each call."""
    try:
        given = (agent_data.tools_kwargs.get(tool.name) or {}).get("create_kwargs") or {}
        created = await tool.create(**dict.fromkeys(_taken(tool.create, "create_kwargs"), given))
        instance = created[0] if isinstance(created, tuple) else created
        try:
            kwargs = dict.fromkeys(_taken(tool.execute, "agent_data"), agent_data)
            response, reward, _ = await tool.execute(instance, arguments, **kwargs)
        finally:
            await tool.release(instance)
        return Outcome(*_text_and_images(response), float(reward or 0))
    except LostSessionError as error:
        return Outcome(str(error), fault=LOST if error.was_sent else UNSENT)
    except (Exception, SystemExit) as error:
        sys.stderr.write(printable(traceback.format_exc()))  # It may quote what the model wrote.
        replies = [one for one in getattr(agent_data, "messages", ()) if one["role"] == "assistant"]
        text = describe_error(error)
        if is_tool_outage(error, arguments, replies):
            return Outcome(text, fault=OUTAGE if is_certain_outage(error) else SUSPECTED)
        return Outcome(text, fault="exception", note=DOUBT if is_outage(error) else "")


def _text_and_images(response: Any) -> tuple[str, list[str]]:
    # verl's own class is not our `ToolResponse`, if verl is installed.
    if not hasattr(response, "is_text_only"):
        return text_and_images(response)
    if response.video:
        raise ValueError("a tool can return text and images, and no video")
    if not response.image:
        return response.text or "", []
    text, images = text_and_images([response.text or "", *response.image])
    if len(images) < len(response.image):
        raise ValueError("a tool's images must be PIL images")
    return text, images
