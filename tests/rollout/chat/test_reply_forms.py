"""Forced calls and JSON schemas, under the real chat templates that trl ships."""

import dataclasses
import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from config.schema import PolicyModelConfig
from rollout.batch import Finish
from rollout.chat.reading import ReplyReader
from rollout.chat.reply_forms import ReplyForms
from rollout.chat.request import Chat
from rollout.chat.template import call_form, format_of, written_call
from rollout.chat.tool_formats import CALL_MARK, tool_parsers
from rollout.engines.base import Completion, Request, Sampling
from rollout.engines.constraints import grammar_of
from rollout.replies import opened_tags
from rollout.tokenizer import Tokenizer
from tests.support.peers import needs_peers
from tests.support.tool_episodes import ARGUMENTS, QUESTION, TOOLS
from tests.zoo.checkpoints import write_tokenizer_and_config
from tests.zoo.families import FAMILIES

pytestmark = needs_peers
TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3_6": "qwen3",
    "qwen3_coder": "qwen3",
    "glm4moe": "glm4_5",
    "glm5": "glm4_5",
    "gemma4": "gemma4",
    "llama3_1": "llama3",
    "mistral_medium_3_5": "mistral3",
    "deepseekv3_v5": "r1_distill",
    "deepseekv4_1_flash": "r1_distill",
    "gptoss": "gpt_oss",
    "smollm2": "qwen3",
}
# Every value of this schema is short, so that a random walk ends.
PROPERTIES = {
    "size": {"type": "integer", "minimum": 1, "maximum": 9},
    "colour": {"$ref": "#/$defs/Colour"},
    "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    "corner": {
        "type": "object",
        "properties": {"x": {"const": "a b"}},
        "additionalProperties": False,
    },
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["size", "colour"],
    "additionalProperties": False,
    "$defs": {"Colour": {"type": "string", "enum": ["red", "dark blue"]}},
}
SMALL_TOOLS = [
    {"type": "function", "function": {"name": "paint", "description": "", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest", "description": ""}},
]


class Model:
    """A template with its parser, and llguidance's view of its tokens."""

    def __init__(self, folder, template):
        write_tokenizer_and_config(
            dataclasses.replace(FAMILIES[TEMPLATES[template]], template=template), folder
        )
        self.tokenizer = Tokenizer(folder, PolicyModelConfig())
        call, backend = written_call(self.tokenizer, {}), self.tokenizer.backend
        self.parser = tool_parsers()[format_of(call) if call else "hermes"]
        self.forms = ReplyForms(self.tokenizer, self.parser, {})
        self.opening = opened_tags(self.tokenizer.render([QUESTION]))
        self.is_open = self.opening.rstrip().endswith("<think>")
        self.end = self.tokenizer.stop_ids[0]
        self.vocabulary = from_tokenizer(backend, eos_token=self.end)
        added = backend.added_tokens_decoder.items()
        self.special = {
            token.content: key for key, token in added if self.vocabulary.is_special_token(key)
        }

    def matcher(self, chat, text=""):
        """Return the state after any open thinking and this text, or None if it is refused."""
        grammar = grammar_of(self.forms.constraint(chat, self.opening), self.special)
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        [self.ids] = self.tokenizer.encode_rendered(["Hm.</think>" * self.is_open + text])
        return matcher if matcher.consume_tokens(self.ids) else None

    def random_reply(self, chat, seed):
        matcher, chooser = self.matcher(chat), random.Random(seed)
        while self.ids[-1:] != [self.end]:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            added = [token for token in allowed if token in self.special.values()]
            self.ids.append(chooser.choice(added if added and chooser.random() < 0.5 else allowed))
            assert matcher.consume_token(self.ids[-1]), matcher.get_error()
        reader = ReplyReader(
            self.tokenizer, self.parser, chat, Request(0, (), Sampling(1), 0), self.is_open
        )
        return reader.read(Completion(0, self.ids, [0.0] * len(self.ids), Finish.STOP)).reply


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    return functools.cache(lambda template: Model(tmp_path_factory.mktemp(template), template))


def asking(**fields):
    return Chat.of(messages=[QUESTION], is_streamable=True, **fields)


@pytest.mark.parametrize(
    "template", [name for name in TEMPLATES if name not in ("gptoss", "smollm2")]
)
def test_a_forced_call_may_be_just_what_the_template_writes_and_no_text(model_of, template):
    model, count = model_of(template), 1 if template == "llama3_1" else 2
    arguments = {name: ARGUMENTS[name] for name in ("code", "count", "zip")}
    calls = [call_form(model.tokenizer, {}).call(0, "look_up", arguments)] * count
    reply = {
        "role": "assistant",
        "content": call_form(model.tokenizer, {}).no_content,
        "tool_calls": calls,
    }
    text = model.tokenizer.render([QUESTION, reply], False, tools=TOOLS).rpartition("Where?")[2]
    start = text.index("{") if template == "llama3_1" else CALL_MARK.search(text).start()
    [ids] = model.tokenizer.encode_rendered([text[start:]])
    end = next(
        (index for index, token in enumerate(ids) if token in model.tokenizer.stop_ids), None
    )
    written = model.tokenizer.backend.decode(ids[:end])
    chat = asking(tools=TOOLS, forced_tools=["look_up"])
    matcher = model.matcher(chat, written)
    assert matcher and matcher.is_accepting(), written
    assert not model.matcher(chat, "It is Oslo.")
    assert count == 1 or not model.matcher(
        asking(tools=TOOLS, forced_tools=["look_up"], max_calls=1), written
    )


@pytest.mark.parametrize("template", TEMPLATES)
def test_whatever_a_form_allows_is_read_as_what_was_demanded(model_of, template):
    model, names = model_of(template), set()
    for seed in range(8):
        reply = model.random_reply(asking(tools=SMALL_TOOLS, forced_tools=["paint", "rest"]), seed)
        assert (
            len(reply.message["tool_calls"]) == len(reply.tool_calls)
            and not reply.message["content"]
        ), reply
        for call in reply.tool_calls:
            jsonschema.validate(
                call.arguments, SCHEMA if call.name == "paint" else {"maxProperties": 0}
            )
            names.add(call.name)
    assert names == {"paint", "rest"}
    named = model.random_reply(asking(tools=SMALL_TOOLS, forced_tools=["rest"], max_calls=1), 0)
    assert [call.name for call in named.tool_calls] == ["rest"]
    for seed in range(2):
        jsonschema.validate(
            json.loads(model.random_reply(asking(json_schema=SCHEMA), seed).message["content"]),
            SCHEMA,
        )


def test_with_a_schema_the_model_may_still_think_and_call_tools(model_of):
    model, call = model_of("qwen3"), '<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>'
    chat = asking(tools=SMALL_TOOLS, json_schema={"type": "object"})
    assert all(
        model.matcher(chat, f"<think>\nHm.\n</think>\n\n{text}").is_accepting()
        for text in (call, '{"a": 1}')
    )
    assert not model.matcher(
        asking(tools=SMALL_TOOLS, json_schema={"type": "object"}, max_calls=0), call
    )
