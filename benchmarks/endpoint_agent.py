"""The agent of `benchmarks.endpoint`.

Its row says whether it calls `generate`, or the endpoint through `openai`.
"""

import itertools
from typing import Any

import openai

WORDS = ("go", "on", "and", "say", "more", "about", "it")
"""Each is one token."""
# Creating a client takes longer than many requests, and most of that goes into loading
# certificates.
CLIENT = openai.OpenAI(api_key="none")
CLIENT.chat.completions  # noqa: B018  (The client imports this at its first use, which would be in every process.)


def run(row: dict[str, Any], conversation: Any) -> None:
    client = CLIENT.with_options(base_url=conversation.base_url, api_key=conversation.api_key)
    messages, task = list(row["messages"]), row["extra_info"]
    answer = " ".join(itertools.islice(itertools.cycle(WORDS), task["words"]))
    for _ in range(task["turns"]):
        if task["uses_endpoint"]:
            response = client.chat.completions.create(
                model="any", messages=messages, max_tokens=task["tokens"]
            )
            text = response.choices[0].message.content
        else:
            text = conversation.generate(messages, max_tokens=task["tokens"]).text
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": answer}]
