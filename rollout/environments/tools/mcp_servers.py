"""Offer the tools of MCP servers, through the official client.

Each tool process has one session with each server. A lost session is renewed by replacing that
process.
"""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

from config.errors import UserError, first_line
from config.secrets import redacted
from rollout.environments.tools.files import MCP_KEY
from tandem_internal.tool_classes import BaseTool, OpenAIFunctionToolSchema

REMOTE_START_TIMEOUT_S = 30.0
PING_TIMEOUT_S = 10.0
METHOD_NOT_FOUND = -32601


class McpToolError(Exception):
    """A server has answered a call with an error."""


class LostSessionError(Exception):
    """A server has ended, or has forgotten this process's session."""

    def __init__(self, message: str, was_sent: bool = True) -> None:
        super().__init__(message)
        self.was_sent = was_sent


class McpTool(BaseTool):
    """One tool of a server."""

    def __init__(self, session: Any, server: str, listed: dict[str, Any]) -> None:
        function = {
            "name": listed["name"],
            "description": listed.get("description", ""),
            "parameters": listed["inputSchema"],
        }
        super().__init__({}, OpenAIFunctionToolSchema.model_validate({"function": function}))
        self._session, self._server = session, server
        hints = listed.get("annotations", {})
        self.is_repeatable = hints.get("readOnlyHint") or hints.get("idempotentHint", True)

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **_: Any
    ) -> tuple[Any, float, dict]:
        if not (self.is_repeatable or await self._is_alive()):
            raise LostSessionError(f"The MCP server {self._server} was lost.", was_sent=False)
        try:
            result = _as_json(await self._session.call_tool(self.name, parameters))
        except Exception as error:
            # The client's errors differ by release and transport, and a server may send any code. A
            # ping settles it.
            if await self._is_alive():
                raise McpToolError(str(error)) from None
            raise LostSessionError(
                f"The MCP server {self._server} was lost: {first_line(error)}"
            ) from None
        if result.get("isError"):
            raise McpToolError(" ".join(part.get("text", "") for part in result["content"]))
        return result["content"] or result.get("structuredContent") or "", 0.0, {}

    async def _is_alive(self) -> bool:
        try:
            await asyncio.wait_for(self._session.send_ping(), PING_TIMEOUT_S)
        except Exception as error:
            return getattr(getattr(error, "error", None), "code", None) == METHOD_NOT_FOUND
        return True


async def mcp_tools(
    servers: dict[str, dict[str, Any]], path: str, resources: AsyncExitStack
) -> list[BaseTool]:
    """Connect to each server of the file at `path`, and return the tools of all."""
    try:
        from mcp import ClientSession
    except ImportError:
        raise UserError(f"{MCP_KEY} needs the MCP client. Install the extra `mcp`.") from None
    tools: list[BaseTool] = []
    for name, server in servers.items():
        # A command may first have to download its server.
        timeout_s = None if server["transport"] == "stdio" else REMOTE_START_TIMEOUT_S
        try:
            read, write, *_ = await resources.enter_async_context(_transport(server))
            session = await resources.enter_async_context(ClientSession(read, write))
            async with asyncio.timeout(timeout_s):
                await session.initialize()
                offered = [McpTool(session, name, one) for one in await _listed_tools(session)]
        except BaseException as error:  # The client cancels this task if it cannot connect.
            cause = redacted(f"{type(error).__name__}: {first_line(error)}")
            raise UserError(
                f"{MCP_KEY}: the server {name} of {path} does not answer ({cause}). Check its "
                "command or URL."
            ) from None
        tools += [tool for tool in offered if tool.name not in (server.get("disabledTools") or ())]
    return tools


async def _listed_tools(session: Any) -> list[dict[str, Any]]:
    from mcp.types import PaginatedRequestParams

    page = _as_json(await session.list_tools())
    listed = page["tools"]
    while cursor := page.get("nextCursor"):
        page = _as_json(await session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
        listed += page["tools"]
    return listed


def _transport(server: dict[str, Any]) -> Any:
    from mcp import StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    if server["transport"] == "stdio":
        return stdio_client(StdioServerParameters.model_validate(server))
    if server["transport"] == "sse":
        return sse_client(server["url"], server.get("headers"))
    return streamable_http_client(
        server["url"], http_client=create_mcp_http_client(server.get("headers"))
    )


def _as_json(result: Any) -> dict[str, Any]:
    """Return a result under the protocol's names, which no release of the client changes."""
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)
