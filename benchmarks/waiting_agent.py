"""The agent loop of `benchmarks.tool_waits`. Its tool is in `long_tail_agent.py`."""

from typing import Any

from rollout.chat.tool_calls import ToolCall


async def run(row: dict[str, Any], conversation: Any) -> None:
    for delay in row["delays"]:
        await conversation.generate()
        conversation.add("tool", await conversation.call_tool(ToolCall("wait", {"seconds": delay})))
    await conversation.generate()
