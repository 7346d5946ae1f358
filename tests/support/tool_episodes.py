"""An episode with a tool call, in which a scripted model writes just as its chat template would."""

import asyncio
import functools
import itertools
import json
from contextlib import suppress

import numpy as np

from rollout.batch import Finish, Prompt
from rollout.chat.conversation import AgentContext, Conversation
from rollout.chat.encoding import ChatEncoder
from rollout.chat.template import format_of, written_call
from rollout.chat.tool_formats import tool_parsers
from rollout.chat.tool_values import Outcome
from rollout.engines.base import Completion, Sampling
from rollout.environments.loop import LoopConversation, use_tools
from rollout.episodes import Episode
from tests.support.launches import config_with
from trainer.checks.agents import agent_findings

ARGUMENTS = {
    "code": "  if x:\n    f('007')",
    "count": 3,
    "exact": True,
    "tags": [1, "a"],
    "zip": "007",
}
TYPES = {"code": "string", "count": "integer", "exact": "boolean", "tags": "array", "zip": "string"}
PROPERTIES = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["code"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "Look.", "parameters": PARAMETERS},
    }
]
QUESTION = {"role": "user", "content": "Where?"}
# Reading a config takes longer than checking a template does.
cached_config = functools.cache(config_with)


def tool_findings(tokenizer, *overrides, is_launch=False):
    config = cached_config(*overrides)
    return list(agent_findings(config, TOOLS, tokenizer, is_launch))


class RecordingTools(list):
    async def call(self, name, arguments, episode):
        self.append((name, arguments))
        return Outcome("Oslo", fields={})


def as_the_template_writes_it(tokenizer):
    """Return the ids of a question, a call in a form that the template accepts, and its answer."""
    for content, arguments in itertools.product(("", None), (ARGUMENTS, json.dumps(ARGUMENTS))):
        call = {
            "type": "function",
            "id": "call00000",
            "function": {"name": "look_up", "arguments": arguments},
        }
        answer = {"role": "tool", "content": "Oslo", "name": "look_up", "tool_call_id": "call00000"}
        messages = [
            QUESTION,
            {"role": "assistant", "content": content, "tool_calls": [call]},
            answer,
        ]
        with suppress(TypeError):
            text = tokenizer.backend.apply_chat_template(
                messages, TOOLS, add_generation_prompt=True, tokenize=False
            )
            if "007" in text:
                return tokenizer.backend.encode(text, add_special_tokens=False)
    raise AssertionError("the template writes no call")


def check_a_call_and_its_answer(tokenizer, stop=None):
    """The model ends its call with the template's token or, if given, with `stop`."""
    expected, decode = as_the_template_writes_it(tokenizer), tokenizer.backend.decode
    [prompt] = tokenizer.encode_rendered([tokenizer.render([QUESTION], tools=TOOLS)])
    # A template may open the thinking in its prompt, and write none in a finished turn.
    start = next(
        (n for n, pair in enumerate(zip(prompt, expected, strict=False)) if len({*pair}) > 1),
        len(prompt),
    )
    after = next(n for n in range(start, len(expected)) if "007" in decode(expected[start:n]))
    # R1-Distill's template forgets to end a turn of one call.
    if not {*expected[after:]} & {*tokenizer.stop_ids}:
        outputs = next(n for n in range(after, len(expected)) if "outputs" in decode(expected[n]))
        expected.insert(outputs, tokenizer.stop_ids[0])
    end = next(n for n in range(after, len(expected)) if expected[n] in tokenizer.stop_ids)
    expected[end] = expected[end] if stop is None else stop
    replies = [expected[start : end + 1], [tokenizer.stop_ids[0]]]
    requests = []
    tools = RecordingTools()

    async def submit(request, on_tokens):
        requests.append(request)
        return Completion(0, reply := replies.pop(0), [0.0] * len(reply), Finish.STOP)

    parser = tool_parsers()[format_of(written_call(tokenizer, {}))]
    context = AgentContext(
        ChatEncoder(tokenizer, {}), parser, cached_config().rollout.multi_turn, TOOLS
    )
    row = {"messages": [QUESTION], "extra_info": {}, "uses_tools": True}
    conversation = Conversation(
        Episode(Prompt(0, np.array(expected[:start])), 0, row), context, Sampling(9999), "", submit
    )
    asyncio.run(use_tools(LoopConversation(conversation, tools), calls_per_turn=1))
    assert tools == [("look_up", ARGUMENTS)]
    assert decode(requests[1].prompt_ids[start:]) == decode(expected[start:])
    assert list(requests[1].prompt_ids) == expected
