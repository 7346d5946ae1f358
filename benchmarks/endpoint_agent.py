"""The agent of `benchmarks.endpoint`. Its row says whether it calls `generate`, or the endpoint through `openai`."""

from typing import Any

import openai

TURNS, REPLY_TOKENS = 2, 16
# Creating a client takes longer than many requests, and most of that goes into loading certificates.
CLIENT = openai.OpenAI(api_key="none")
CLIENT.chat.completions  # noqa: B018  (The client imports this at its first use, which would be in every process.)


def run(row: dict[str, Any], conversation: Any) -> None:
    client = CLIENT.with_options(base_url=conversation.base_url, api_key=conversation.api_key)
    messages = list(row["messages"])
    for _ in range(TURNS):
        if row["extra_info"]["uses_endpoint"]:
            response = client.chat.completions.create(model="any", messages=messages, max_tokens=REPLY_TOKENS)
            text = response.choices[0].message.content
        else:
            text = conversation.generate(messages, max_tokens=REPLY_TOKENS).text
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "Go on."}]
