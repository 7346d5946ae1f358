"""An ordinary agent with one tool.

It knows nothing of Tandem, and runs against any server with OpenAI's API.
"""

import json
import math
import sys
from typing import Any

from openai import OpenAI

PARAMETERS = {
    "type": "object",
    "properties": {"expression": {"type": "string"}},
    "required": ["expression"],
}
TOOLS: Any = [{"type": "function", "function": {"name": "calculate", "parameters": PARAMETERS}}]


def calculate(arguments: str) -> str:
    try:
        return str(math.prod(map(int, json.loads(arguments)["expression"].split("*"))))
    except (ValueError, KeyError, AttributeError):
        return "Error: write a product of whole numbers, such as 12 * 34."


def answer(question: list[Any]) -> str:
    client = OpenAI()
    messages: list[Any] = [
        {"role": "system", "content": "You may use the tool calculate."},
        *question,
    ]
    for _ in range(2):
        completion = client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        reply: Any = completion.choices[0].message
        if not reply.tool_calls:
            break
        messages.append(reply)
        for call in reply.tool_calls:
            result = calculate(call.function.arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.content or ""


row = json.load(sys.stdin)
is_right = answer(row["messages"]).rstrip(".").split()[-1:] == [row["ground_truth"]]
print(json.dumps({"score": float(is_right), "acc": float(is_right)}))
