"""Drive an engine until every episode has ended."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rollout.batch import Batch, Prompt, row_id
from rollout.engine import Completion, Engine, Request, Sampling, require_weights


@dataclass(frozen=True)
class Episode:
    """One response to be sampled."""

    prompt: Prompt
    sample: int

    @property
    def id(self) -> int:
        return row_id(self.prompt.draw, self.sample)


def request_seed(stream: str, episode_id: int, turn: int = 0) -> int:
    """Hashed, so that neighbouring episodes share nothing, and the same on whichever rank runs the episode."""
    digest = hashlib.blake2b(f"{stream}/{episode_id}/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def run_episodes(
    engine: Engine,
    episodes: Sequence[Episode],
    sampling: Sampling,
    stream: str,
    should_break_off: Callable[[int], bool] = lambda _: False,
) -> Batch | None:
    """One row per episode, in order. `stream` names the source of randomness: the run's seed and its purpose.

    `should_break_off` is asked before each engine step, with its number. If it says yes, there is no result.
    """
    version = require_weights(engine)
    for episode in episodes:
        prompt_ids = tuple(episode.prompt.token_ids.tolist())
        engine.add(Request(episode.id, prompt_ids, sampling, request_seed(stream, episode.id)))
    ended: dict[int, Completion] = {}
    steps = itertools.count(1)
    while len(ended) < len(episodes):
        if should_break_off(next(steps)):
            engine.abort([episode.id for episode in episodes if episode.id not in ended])
            return None
        ended.update((completion.id, completion) for completion in engine.step())
    completions = [ended[episode.id] for episode in episodes]
    token_ids = np.array([token for done in completions for token in done.token_ids], dtype=np.int32)
    return Batch(
        prompts={episode.prompt.draw: episode.prompt for episode in episodes},
        ids=np.array([done.id for done in completions], dtype=np.int64),
        lengths=np.array([len(done.token_ids) for done in completions], dtype=np.int64),
        finish=np.array([done.finish for done in completions], dtype=np.int8),
        token_ids=token_ids,
        mask=np.ones(len(token_ids), dtype=bool),
        sampler_log_probs=np.array([value for done in completions for value in done.log_probs], dtype=np.float32),
        weight_versions=np.full(len(token_ids), version, dtype=np.int32),
    )
