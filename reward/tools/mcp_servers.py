"""Offer the tools of MCP servers, through the official client. Each tool process has one session with each server."""

import json
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.secrets import redacted
from reward.tools import BaseTool, OpenAIFunctionToolSchema
from reward.tools.loading import KEY as SECTION

KEY = f"{SECTION}.mcp_config_path"


class McpToolError(Exception):
    """A server has answered a call with an error."""


class McpTool(BaseTool):
    """One tool of a server."""

    def __init__(self, session: Any, listed: dict[str, Any]) -> None:
        function = {
            "name": listed["name"],
            "description": listed.get("description", ""),
            "parameters": listed["inputSchema"],
        }
        super().__init__({}, OpenAIFunctionToolSchema.model_validate({"function": function}))
        self._session = session

    async def execute(self, instance_id: str, parameters: dict[str, Any], **_: Any) -> tuple[Any, float, dict]:
        result = _as_json(await self._session.call_tool(self.name, parameters))
        if result.get("isError"):
            raise McpToolError(" ".join(part.get("text", "") for part in result["content"]))
        return result["content"] or result.get("structuredContent") or "", 0.0, {}


async def mcp_tools(file: Path, resources: AsyncExitStack) -> list[BaseTool]:
    """Connect to each server that the file lists under `mcpServers`, and return the tools of all."""
    try:
        servers = dict(json.loads(file.read_bytes())["mcpServers"])
    except OSError as error:
        raise UserError(f"{KEY}: {file} cannot be read ({error.strerror}). Check the path.") from None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{KEY}: {file} must be JSON with an object named mcpServers ({first_line(error)}).") from None
    try:
        from mcp import ClientSession
        from mcp.types import PaginatedRequestParams
    except ImportError:
        raise UserError(f"{KEY} needs the MCP client. Install the extra `mcp`.") from None
    tools: list[BaseTool] = []
    for name, server in servers.items():
        try:
            read, write, *_ = await resources.enter_async_context(_transport(server))
            session = await resources.enter_async_context(ClientSession(read, write))
            await session.initialize()
            page = _as_json(await session.list_tools())
            tools += [McpTool(session, listed) for listed in page["tools"]]
            while cursor := page.get("nextCursor"):
                page = _as_json(await session.list_tools(params=PaginatedRequestParams(cursor=cursor)))
                tools += [McpTool(session, listed) for listed in page["tools"]]
        except BaseException as error:  # The client cancels this task if it cannot connect.
            cause = redacted(f"{type(error).__name__}: {first_line(error)}")
            raise UserError(
                f"{KEY}: the server {name} of {file} does not answer ({cause}). Check its command or URL."
            ) from None
    return tools


def _transport(server: dict[str, Any]) -> Any:
    from mcp import StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import create_mcp_http_client, streamable_http_client

    if "url" not in server:
        return stdio_client(StdioServerParameters.model_validate(server))
    if server.get("type") == "sse":
        return sse_client(server["url"], server.get("headers"))
    return streamable_http_client(server["url"], http_client=create_mcp_http_client(server.get("headers")))


def _as_json(result: Any) -> dict[str, Any]:
    """Return a result under the protocol's own names, which are the same in all releases of the client."""
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)
