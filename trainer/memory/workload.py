"""What a run's data asks of the models, as far as it is known before the first step."""

import math
from dataclasses import dataclass

from config.schema import Config
from trainer.cluster.dispatch import UPDATE_KEYS, row_cap
from workers.batching.planning import GATHERED_KEY

# Gradient checkpointing runs the forward pass twice, and the backward pass costs two of them.
CHECKPOINTING_WORK = 4 / 3
# A micro-batch's fixed cost on a GPU, in tokens: launching kernels and gathering weights. It is not measured.
MICRO_BATCH_OVERHEAD = 1024


@dataclass(frozen=True)
class Workload:
    """The mean prompt in tokens, or None for the limit, and the steps of the whole run. SFT's rows count as prompts."""

    prompt_tokens: float | None = None
    steps: int = 1

    def group(self, config: Config) -> tuple[float, float, int]:
        """The tokens of a prompt and of a response at its limit, and how many responses share the prompt."""
        if config.supervised:
            return 0, min(self.prompt_tokens or math.inf, config.context_length), 1
        prompt = min(self.prompt_tokens or math.inf, config.data.max_prompt_length)
        return prompt, min(config.data.max_response_length, config.context_length - prompt), config.rollout.n

    def group_tokens(self, config: Config) -> float:
        """The token budget at which a prompt is computed only once."""
        prompt, response, samples = self.group(config)
        return (prompt + samples * (response + GATHERED_KEY * prompt)) / _sequence_ranks(config)

    def relative_work(self, config: Config, budget: int, checkpointing: bool, is_packable: bool = True) -> float:
        """Of an update, against one that computes each token once. A group that is split repeats its prompt."""
        prompt, response, samples = self.group(config)
        rows = (row_cap(config, UPDATE_KEYS["actor"]) if is_packable else 1) or math.inf
        tokens = max(min(budget * _sequence_ranks(config), rows * (prompt + response)), prompt + response)
        fitting = (budget * _sequence_ranks(config) - prompt) // (response + GATHERED_KEY * prompt)
        repeats = math.ceil(samples / max(1, min(fitting, rows)))
        computed = (repeats * prompt + samples * response) / (prompt + samples * response)
        overhead = 1 + MICRO_BATCH_OVERHEAD * _sequence_ranks(config) / tokens
        return computed * overhead * (CHECKPOINTING_WORK if checkpointing else 1)


def _sequence_ranks(config: Config) -> int:
    return config.actor.fsdp_config.ulysses_sequence_parallel_size
