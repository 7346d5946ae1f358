"""A process that runs tools, many calls at a time. Messages are lines of JSON."""

import asyncio
import json
import socket
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from config.errors import UserError
from config.system.user_code import accepted_arguments, own_folder_first
from reward.tools.loading import KEY, function_tools, listed_tools
from reward.verl_imports import stand_in_for_verl

LONGEST_MESSAGE = 2**28
THREADS = 256
"""For functions that are not async, which mostly wait."""


def serve(descriptor: int) -> None:
    asyncio.run(_serve(socket.socket(fileno=descriptor)))


async def _serve(connection: socket.socket) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    reader, writer = await asyncio.open_connection(sock=connection, limit=LONGEST_MESSAGE)
    listed, functions, longest = json.loads(await reader.readline())
    stand_in_for_verl()

    async def answer(number: int, name: str, arguments: dict[str, Any], options: dict[str, Any]) -> None:
        text, reward, fault = await _call(tools[name], arguments, options)
        send(writer, [number, text if len(text) <= 2 * longest else text[:longest] + text[-longest:], reward, fault])

    with ExitStack() as imports:
        try:
            found = []
            for path, load in ((listed, listed_tools), (functions, function_tools)):
                if path:
                    imports.enter_context(own_folder_first(file := Path(path).expanduser()))
                    found += list(load(file))
            if len(tools := {tool.name: tool for tool in found}) < len(found) or not found:
                raise UserError(
                    f"{KEY} needs tools with a name each, and has: {', '.join(t.name for t in found) or 'none'}."
                )
            send(writer, [tool.tool_schema.model_dump(exclude_none=True) for tool in found])
        except UserError as error:
            send(writer, str(error))
        running: set[asyncio.Task[None]] = set()
        async for line in reader:
            running.add(task := asyncio.create_task(answer(*json.loads(line))))
            task.add_done_callback(running.discard)


def send(writer: asyncio.StreamWriter, message: Any) -> None:
    writer.write(json.dumps(message, default=str).encode() + b"\n")


async def _call(tool: Any, arguments: dict[str, Any], options: dict[str, Any]) -> tuple[str, float, str | None]:
    """As in verl, an instance is created and released for each call."""
    try:
        created = await tool.create(
            **accepted_arguments(tool.create, {"create_kwargs": options.get("create_kwargs") or {}})
        )
        instance = created[0] if isinstance(created, tuple) else created
        try:
            offered = {
                "agent_data": SimpleNamespace(request_id=instance, tools_kwargs={tool.name: options}, extra_fields={})
            }
            response, reward, _ = await tool.execute(instance, arguments, **accepted_arguments(tool.execute, offered))
        finally:
            await tool.release(instance)
        if getattr(response, "image", None) or getattr(response, "video", None):
            raise ValueError("a tool can return only text")
        return str(getattr(response, "text", response) or ""), float(reward or 0), None
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {_brief(error)}", 0.0, "exception"


def _brief(error: Any) -> str:
    """pydantic's own words are too long for a model's context."""
    if type(error).__name__ != "ValidationError" or not hasattr(error, "errors"):
        return str(error)
    return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
