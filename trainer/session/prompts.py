"""Check a call of `sample`, and turn it into the episodes of one group."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from config.errors import UserError, first_line, raise_problems
from rollout.batch import SAMPLE_BITS, Array, Prompt
from rollout.engines.base import MAX_TOP_LOG_PROBS, Sampling, seed_of
from rollout.engines.vllm.arguments import TEMPERATURES
from rollout.episodes import Episode
from rollout.tokenizer import Tokenizer
from tandem_internal.session_values import SampleSettings
from trainer.session.arrays import token_list


@dataclass(frozen=True)
class Prompts:
    """What a model can be asked."""

    tokenizer: Tokenizer
    vocab_size: int
    context_length: int

    def token_ids(self, prompt: Any) -> Array:
        """Return the tokens of a prompt, which is given as those or as a chat's messages."""
        if isinstance(prompt, str | Mapping):
            raise UserError(
                f"The prompt must be token ids, or a list of messages, not {prompt!r:.60}."
            )
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = self._encode(list(prompt))
        ids = token_list("The prompt", prompt, self.vocab_size)
        if not 0 < len(ids) < self.context_length:
            raise UserError(
                f"The prompt has {len(ids):,} tokens. It needs at least one, and must leave room "
                f"for a response in the {self.context_length:,} of rollout.max_model_len."
            )
        return ids.astype(np.int32)

    def sampling(self, settings: SampleSettings) -> Sampling:
        raise_problems(self._problems(settings))
        stop_ids = self.tokenizer.stop_ids if settings.stop_ids is None else settings.stop_ids
        return Sampling(
            int(settings.max_tokens or self.context_length),
            tuple(token_list("stop_ids", stop_ids, self.vocab_size).tolist()),
            float(settings.temperature),
            float(settings.top_p),
            top_k=int(settings.top_k) if 0 < settings.top_k < self.vocab_size else 0,
            context_length=self.context_length,
            top_log_probs=int(settings.top_log_probs),
        )

    def _encode(self, messages: list[Any]) -> list[int]:
        try:
            return self.tokenizer.encode_rendered([self.tokenizer.render(messages)])[0]
        except Exception as error:  # A template raises what it likes.
            raise UserError(
                f"The chat template cannot write these messages: {first_line(error):.200}"
            ) from None

    def _problems(self, settings: SampleSettings) -> Iterator[str]:
        ranges: dict[str, tuple[Any, float, float]] = {
            "n": (Integral, 1, 2**SAMPLE_BITS),
            "max_tokens": (Integral, 1, math.inf),
            "top_k": (Integral, -1, math.inf),
            "top_log_probs": (Integral, 0, min(MAX_TOP_LOG_PROBS, self.vocab_size)),
            "seed": (Integral, -math.inf, math.inf),
            "top_p": (Real, 1e-6, 1),
            "temperature": (Real, *TEMPERATURES),
        }
        also = {"max_tokens": None, "seed": None, "temperature": 0}
        for name, (kind, lowest, highest) in ranges.items():
            value = getattr(settings, name)
            if name in also and isinstance(value, Real | None) and value == also[name]:
                continue
            if not (isinstance(value, kind) and lowest <= value <= highest):
                what = "a whole number" if kind is Integral else "a number"
                other = f", or {also[name]}" if name in also else ""
                yield (
                    f"{name} is {value!r:.40}. It must be {what} from {lowest:g} to "
                    f"{highest:g}{other}."
                )
        stop = settings.stop
        if not (isinstance(stop, list | tuple) and all(isinstance(s, str) and s for s in stop)):
            yield f"stop must be a list of texts that are not empty, not {stop!r:.60}."


def episodes_of(
    prompt: Prompt, sampling: Sampling, settings: SampleSettings, stream: str
) -> list[Episode]:
    """Return a group's episodes. `stream` names their random numbers, unless they have a seed."""
    stream = stream if settings.seed is None else str(settings.seed)
    return [
        Episode(
            prompt,
            sample,
            sampling=sampling,
            seed=seed_of(f"{stream}/{sample}"),
            stop=tuple(settings.stop),
        )
        for sample in range(settings.n)
    ]
