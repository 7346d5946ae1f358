"""Record an episode's contexts as one row, in which each sampled token stands once."""

from dataclasses import dataclass, field

import numpy as np

from rollout.batch import Array, Prompt, shared_length
from rollout.chat.encoding import Encoded
from rollout.engines.base import Completion
from rollout.episodes import Transcript
from rollout.image_input import ImageInput, token_keys


@dataclass(eq=False)
class Context:
    """A path from the root of the tree to a leaf. It grows for as long as requests extend it."""

    token_ids: Array
    images: tuple[ImageInput, ...]
    row_indices: Array
    """The index in the row of each token. Those of the prompt are negative."""


@dataclass
class TokenTree:
    """The contexts of one episode, with the columns of its row."""

    prompt: Prompt
    transcript: Transcript = field(default_factory=Transcript)
    contexts: list[Context] = field(default_factory=list)
    restarts: list[int] = field(default_factory=list)
    forks: dict[int, int] = field(default_factory=dict)
    turn_rewards: dict[int, float] = field(default_factory=dict)
    images: list[ImageInput] = field(default_factory=list)

    def add(
        self, request: Encoded, completion: Completion, stands_alone: bool
    ) -> tuple[Context, int]:
        """Append a reply, with the part of its request that the row lacks.

        Return its context and the shared length. A request that `stands_alone` is stored whole.
        """
        base, shared = (None, 0) if stands_alone else self._longest_match(request)
        start = len(self.transcript.token_ids)
        if base is None:
            self.restarts.append(start)
        else:
            self.forks[start] = start - 1 - int(base.row_indices[shared - 1])
        self.images += [
            image.at(image.places + start - shared)
            for image in request.images
            if image.places[0] >= shared
        ]
        self.transcript.add_turn(request.token_ids[shared:], completion)
        sees_prompt = base is not None and base.row_indices[0] < 0
        choices = completion.routed_experts
        if sees_prompt and choices is not None and self.transcript.prompt_experts is None:
            # A view would keep the choices of the whole context alive.
            self.transcript.prompt_experts = choices[: len(self.prompt.token_ids) - 1].copy()
        inherited = base.row_indices[:shared] if base else np.arange(0)
        row_indices = np.concatenate([inherited, np.arange(start, len(self.transcript.token_ids))])
        token_ids = np.array([*request.token_ids, *completion.token_ids], np.int32)
        # A request that holds a whole context extends it. Any other begins a branch.
        if base in self.contexts and base and shared == len(base.token_ids):
            base.token_ids, base.images, base.row_indices = token_ids, request.images, row_indices
            return base, shared
        self.contexts.append(Context(token_ids, request.images, row_indices))
        return self.contexts[-1], shared

    def _longest_match(self, request: Encoded) -> tuple[Context | None, int]:
        """Return the context that begins most like the request, and the shared length.

        Of equals, it is the newest.
        """
        keys, prompt = token_keys(*request), self.prompt
        root = Context(prompt.token_ids, prompt.image_inputs, np.arange(-len(prompt.token_ids), 0))
        best: tuple[Context | None, int] = None, 0
        for context in (*reversed(self.contexts), root):
            # Only a context that agrees just past the best match so far can beat it.
            place = best[1]
            is_too_short = place >= min(len(keys), len(context.token_ids))
            if is_too_short or context.token_ids[place] != request.token_ids[place]:
                continue
            shared = shared_length([keys, token_keys(context.token_ids, context.images)])
            # The prompt is stored outside the row, and a teacher may get another, so no branch
            # begins inside it.
            if shared > best[1] and context.row_indices[shared - 1] >= -1:
                best = context, shared
        return best
