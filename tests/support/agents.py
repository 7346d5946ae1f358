"""Episodes against a model that replies from a script.

All else is real: processes, the endpoint, the template.
"""

import asyncio
import json
import math
import socket
import threading
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from rollout.batch import Finish, Prompt
from rollout.chat.conversation import Conversation
from rollout.endpoint.server import Endpoint
from rollout.engines.base import Completion, Sampling
from rollout.environments.runner import conversation_row
from rollout.environments.service.client import AgentService
from rollout.environments.service.server import Server
from rollout.episodes import Episode
from rollout.models.files import has_image_processor
from rollout.replica import ReplicaRollout, Slice
from rollout.tokenizer import Tokenizer
from tandem_internal.channel import Channel
from tests.support.launches import ROLLOUT, config_with
from trainer.episodes.agent_setup import service_settings

QUESTION = [{"role": "user", "content": "Sum?"}]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def scripted(tokenizer, text, request):
    """Return the completion for a script's entry, which is a text or a list of token ids."""
    ending = (
        "<|im_end|>"
        if "<|im_end|>" in tokenizer.backend.get_added_vocab()
        else tokenizer.backend.eos_token
    )
    [ids] = [text] if isinstance(text, list) else tokenizer.encode_rendered([text + ending])
    kept = ids[: request.max_tokens]
    return Completion(
        request.id,
        kept,
        [-1.0] * len(kept),
        Finish.STOP if kept == ids else Finish.LENGTH,
        [1] * len(kept),
    )


class ScriptedEngine:
    """An engine that replies from scripts.

    If there are several, each prompt's first token is its script's index.
    """

    version = 1

    def __init__(self, tokenizer, scripts):
        self.tokenizer, self.scripts = tokenizer, [list(script) for script in scripts]
        self.waiting, self.requests = [], []

    def add(self, request):
        self.waiting.append(request)
        self.requests.append(request)

    def step(self):
        ended, self.waiting = list(map(self._complete, self.waiting)), []
        return ended

    def _complete(self, request):
        script = self.scripts[request.prompt_ids[0] if len(self.scripts) > 1 else 0]
        return scripted(self.tokenizer, script.pop(0), request)

    def running(self, ids):
        return []

    def abort(self, ids):
        assert not ids


def settings_for(folder, *options, schemas=None):
    overrides = [
        option
        if option.startswith(("data.", "trainer.", "reward.", "plugins."))
        else f"{ROLLOUT}.{option}"
        for option in options
    ]
    config = config_with(
        f"{ROLLOUT}.multi_turn={{enable:{bool(schemas)},tool_processes:1}}",
        "data.max_prompt_length=512",
        *overrides,
    )
    config = config.with_values({"has_images": has_image_processor(folder)})
    return service_settings(config, schemas), Tokenizer(folder, config.model)


def agents_for(folder, *options, schemas=None):
    settings, tokenizer = settings_for(folder, *options, schemas=schemas)
    return settings.build(folder), tokenizer


def service_on_thread(settings, folder):
    """Do what `AgentService.start` does, without a new process, which takes seconds to start."""
    agents, (ours, theirs) = settings.build(folder), socket.socketpair()
    thread = threading.Thread(target=Server(Channel(theirs), agents).run, daemon=True)
    thread.start()

    def stop(wait_s):
        thread.join(wait_s)
        agents.close()
        theirs.close()

    return AgentService(Channel(ours), stop)


def row_of(extra_info=None, uses_tools=False):
    scoring = {"data_source": "sums", "ground_truth": "7", "extra_info": extra_info or {}}
    return {"messages": QUESTION, "uses_tools": uses_tools} | scoring


def run_episodes(
    folder,
    scripts,
    *options,
    schemas=None,
    tokens=900,
    extra_info=None,
    infos=None,
    start=service_on_thread,
):
    """Run an episode for each script.

    With `infos`, there is one for each of those, and all share one script.
    """
    settings, tokenizer = settings_for(folder, *options, schemas=schemas)
    [question] = tokenizer.encode_rendered([tokenizer.render(QUESTION)])
    rows = [row_of(info, bool(schemas)) for info in infos or [extra_info] * len(scripts)]
    episodes = [Episode(Prompt(n, np.array([n, *question])), 0, row) for n, row in enumerate(rows)]
    engine = ScriptedEngine(tokenizer, scripts)
    sampling = Sampling(tokens, context_length=tokens + 2000)
    with closing(start(settings, folder)) as service:
        batch = (
            ReplicaRollout(engine, service.open(sampling, "test"))
            .run(Slice(sampling, "test", episodes))
            .ended
        )
    batch = batch.with_columns(
        prompts={episode.prompt.group_id: episode.prompt for episode in episodes}
    )
    return batch.take(np.argsort(batch.ids)), tokenizer, engine.requests


@contextmanager
def open_episode(folder, script, *options, tokens=2000, context=4000, prompt_text=None):
    """Give one episode's URL and key, for the test itself to be the agent.

    Replies wait while `may_reply` is clear, and a stream pauses after `most_streamed` tokens.
    """
    agents, tokenizer = agents_for(folder, *options)
    script, endpoint = script if isinstance(script, list) else list(script), Endpoint("127.0.0.1")
    episode = SimpleNamespace(
        url=f"{endpoint.url}/v1",
        requests=[],
        replies=[],
        may_reply=threading.Event(),
        tokenizer=tokenizer,
    )
    episode.may_reply.set()
    episode.most_streamed = math.inf

    async def submit(request, on_tokens):
        episode.requests.append(request)
        while not episode.may_reply.is_set():
            await asyncio.sleep(0.01)
        completion = scripted(tokenizer, script[len(episode.replies)], request)
        episode.replies.append((request, completion))
        for index in range(len(completion.token_ids) - 1 if request.streams else 0):
            while index >= episode.most_streamed:
                await asyncio.sleep(0.01)
            on_tokens(replace(completion.part(index, index + 1), finish=Finish.PAUSED))
            await asyncio.sleep(0)
        return completion

    prompt = Prompt(
        0, np.array(tokenizer.encode_rendered([prompt_text or tokenizer.render(QUESTION)])[0])
    )
    sampling = Sampling(tokens, context_length=context)
    episode.conversation = Conversation(
        Episode(prompt, 0, row_of()), agents.context, sampling, "test", submit
    )
    episode.trace, episode.endpoint = episode.conversation.trace, endpoint
    agents.submit(endpoint.start()).result()
    try:
        with endpoint.opened(episode.conversation) as episode.key:
            yield episode
    finally:
        agents.submit(endpoint.close()).result()
        agents.close()
    assert not episode.trace.failure, episode.trace.failure


def trained_with_contexts(batch, row=0):
    """Return each trained token of a row, after all that the update will let it see."""
    tokens, mask = batch.split(batch.token_ids)[row], batch.split(batch.mask)[row]
    restarts, forks = batch.split(batch.restarts)[row], batch.split(batch.forks)[row]
    prompt = tuple(batch.prompts[batch.groups[row]].token_ids.tolist())
    sequences = []
    for index, token in enumerate(tokens.tolist()):
        previous = index - 1 - forks[index]
        sequences.append(
            (*(() if restarts[index] else sequences[previous] if previous >= 0 else prompt), token)
        )
    return [sequence for sequence, is_trained in zip(sequences, mask, strict=True) if is_trained]


def sampled_with_contexts(replies):
    """Return each token of these requests' completions, after all that the engine saw."""
    return [
        (*request.prompt_ids, *completion.token_ids[: index + 1])
        for request, completion in replies
        for index in range(len(completion.token_ids))
    ]


def row_of_episode(episode):
    return conversation_row(0, episode.conversation).with_columns(
        prompts={0: episode.conversation.tree.prompt}
    )


def assert_each_token_is_trained_once_in_its_context(episode):
    assert trained_with_contexts(row_of_episode(episode)) == sampled_with_contexts(episode.replies)
