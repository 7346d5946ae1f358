"""Run the library's `null` harness, a chat with the task's tools, within the host.

The library would install its packages, and start a Python for each turn of each episode.
"""

from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

import httpx
from openai import APIConnectionError, AsyncOpenAI
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.errors import InterceptionError
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult


def run_chats_in_process() -> None:
    """Change the harness for the runtime `subprocess`. In a container it stays as it is."""
    chat, setup, launch = _Chat(), NullHarness.setup, NullHarness.launch

    async def setup_if_needed(harness: Any, runtime: Any) -> None:
        if runtime.type != "subprocess":
            await setup(harness, runtime)

    async def launch_here(
        harness: Any, ctx: Any, trace: Any, runtime: Any, *others: Any, **options: Any
    ) -> Any:
        if runtime.type != "subprocess":
            return await launch(harness, ctx, trace, runtime, *others, **options)
        await chat.run(harness, ctx.model, *others, **options)
        return ProgramResult(exit_code=0, stdout="", stderr="")

    NullHarness.setup, NullHarness.launch = setup_if_needed, launch_here


class _Chat:
    """The library's own chat program, with one pool of connections for all episodes."""

    def __init__(self) -> None:
        # Its modules find one another only once they are joined into this one source.
        names: dict[str, Any] = {"__name__": "verifiers_chat_program"}
        exec(compile(CHAT_PROGRAM_SOURCE, "<verifiers' chat program>", "exec"), names)
        names["chat"] = _whole_reply
        self._program = SimpleNamespace(**names)
        self._http = httpx.AsyncClient(timeout=None, limits=httpx.Limits(max_connections=None))

    async def run(
        self,
        harness: Any,
        model: str,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> None:
        program, messages = self._program, _opening(*harness.resolve_prompt(data))
        # A retry after a hook's error would sample a second reply.
        options: dict[str, Any] = {"max_retries": 0, "timeout": None, "http_client": self._http}
        client = AsyncOpenAI(base_url=endpoint, api_key=secret, **options)
        timeout_s = harness.config.tool_timeout
        servers = {name: {"url": url, "timeout": timeout_s} for name, url in mcp_urls.items()}
        arguments = SimpleNamespace(
            api_key=secret,
            tool_interception_url=tool_interception_url,
            bash=False,
            edit=False,
            search=False,
        )
        async with AsyncExitStack() as stack:
            tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
            turns = program.Compactor(client, model, tools, enabled=False, threshold=None)
            await program.run_chat_loop(
                arguments, turns, messages, dispatch, connections, self._http
            )


async def _whole_reply(client: AsyncOpenAI, model: str, messages: Any, tools: Any) -> Any:
    """Ask without a stream, which one process would have to parse for all episodes' tokens."""
    options = {"tools": tools} if tools else {}
    try:
        return await client.chat.completions.create(model=model, messages=messages, **options)
    except APIConnectionError as error:
        raise InterceptionError("The connection to the model has failed.") from error


def _opening(system_prompt: str | None, prompt: Any) -> list[dict[str, Any]]:
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    if isinstance(prompt, list):
        return [*messages, *map(message_to_wire, prompt)]
    return [*messages, {"role": "user", "content": prompt}] if prompt else messages
