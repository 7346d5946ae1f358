"""What a run's data asks of the models, as far as it is known before the first step."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from config.schema import ACTOR, Config
from config.schema.training import DEFAULT_MINI_BATCH_PROMPTS
from trainer.memory.budgets import row_cap
from workers.batching.planning import GATHERED_KEY

# Gradient checkpointing runs the forward pass twice, and the backward pass costs as much as two.
CHECKPOINTING_WORK = 4 / 3
# Launching kernels and the first gather cost each micro-batch this many tokens on a GPU. It is not
# measured.
MICRO_BATCH_OVERHEAD = 1024


def sequence_ranks(config: Config) -> int:
    """Return the devices over which the actor splits a sequence."""
    return config.actor.fsdp_config.ulysses_sequence_parallel_size


class Traffic(NamedTuple):
    """What it costs a micro-batch to gather the weights and reduce the gradients.

    Both sizes are per device.
    """

    tokens: float = 0
    """The tokens that could be computed in that time."""
    mini_batch_tokens: float = math.inf
    """The most tokens over which the cost can be spread, whatever the budget."""


@dataclass(frozen=True)
class Workload:
    """The size of a run's data, from which the planner compares the cost of token budgets."""

    prompt_tokens: float | None = None
    """The mean length of a prompt, or None to assume the limit. In SFT it is the mean length of a
    row."""

    def group(self, config: Config) -> tuple[float, float, int]:
        """Return the tokens of a prompt, those of a full response, and the responses per prompt."""
        config = config.widest
        if config.supervised:
            return 0, min(self.prompt_tokens or math.inf, config.context_length), 1
        prompt = min(self.prompt_tokens or math.inf, config.data.max_prompt_length)
        response = min(config.data.max_response_length, config.context_length - prompt)
        return prompt, response, config.rollout.n

    def group_tokens(self, config: Config) -> float:
        """Return the token budget per device at which a prompt is computed only once."""
        prompt, response, samples = self.group(config)
        return (prompt + samples * (response + GATHERED_KEY * prompt)) / sequence_ranks(config)

    def mini_batch_tokens(self, config: Config) -> float:
        """Return the tokens of an optimizer step on all devices, with each prompt counted once."""
        prompt, response, samples = self.group(config)
        prompts = config.data.train_batch_size
        if not config.supervised:
            prompts = min(prompts, config.actor.ppo_mini_batch_size or DEFAULT_MINI_BATCH_PROMPTS)
        return prompts * (prompt + samples * response)

    def relative_work(
        self, config: Config, budget: int, checkpointing: bool, is_packable: bool, traffic: Traffic
    ) -> float:
        """Return an update's time, relative to one that computes each token once and never waits.

        A group that is split over several micro-batches repeats its prompt in each. FSDP sends
        while it computes, so the slower of the two sets the pace.
        """
        prompt, response, samples = self.group(config)
        max_rows = (row_cap(config, f"{ACTOR}.ppo") if is_packable else 1) or math.inf
        ranks = sequence_ranks(config)
        row = prompt + response
        micro_batch_tokens = max(min(budget * ranks, max_rows * row), row)
        rows_in_budget = (budget * ranks - prompt) // (response + GATHERED_KEY * prompt)
        prompt_copies = math.ceil(samples / max(1, min(rows_in_budget, max_rows)))
        repetition = (prompt_copies * prompt + samples * response) / (prompt + samples * response)
        overhead = 1 + MICRO_BATCH_OVERHEAD * ranks / micro_batch_tokens
        computing = repetition * overhead * (CHECKPOINTING_WORK if checkpointing else 1)
        micro_batches_per_token = max(
            repetition * ranks / micro_batch_tokens, 1 / traffic.mini_batch_tokens
        )
        return max(computing, traffic.tokens * micro_batches_per_token)
