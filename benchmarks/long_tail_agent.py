"""The tool and the agent loop of `benchmarks.async_modes`.

Its turns and its waits are both log-normal.
"""

import asyncio
import math
import random
from typing import Any

__all__ = ["wait"]
MEDIAN_CALLS, MOST_CALLS, MEDIAN_WAIT_S = 1.5, 16, 1.0


async def wait(seconds: float) -> str:
    await asyncio.sleep(seconds)
    return "Go on."


async def run(row: dict[str, Any], conversation: Any) -> None:
    from rollout.chat.tool_calls import ToolCall  # The tool's process needs none of Tandem.

    numbers = random.Random(f"{row['extra_info']['index']}/{(await conversation.generate()).text}")
    for _ in range(min(MOST_CALLS, math.floor(MEDIAN_CALLS * numbers.lognormvariate(0, 1)))):
        call = ToolCall("wait", {"seconds": MEDIAN_WAIT_S * numbers.lognormvariate(0, 1)})
        conversation.add("user", await conversation.call_tool(call))
        await conversation.generate()
