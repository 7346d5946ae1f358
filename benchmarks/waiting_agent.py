"""The tool and the agent loop of `benchmarks.tool_waits`."""

import asyncio
from typing import Any

__all__ = ["wait"]


async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "Go on."


async def run(row: dict[str, Any], conversation: Any) -> None:
    from rollout.chat.tool_calls import ToolCall  # The tool's process needs none of Tandem.

    for delay in row["delays"]:
        await conversation.generate()
        conversation.add("tool", await conversation.call_tool(ToolCall("wait", {"seconds": delay})))
    await conversation.generate()
