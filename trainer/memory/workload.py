"""What a run's data asks of the models, as far as it is known before the first step."""

import math
from dataclasses import dataclass

from config.schema import Config
from trainer.memory.budgets import UPDATE_KEYS, row_cap
from workers.batching.planning import GATHERED_KEY

# Gradient checkpointing runs the forward pass twice, and the backward pass costs as much as two.
CHECKPOINTING_WORK = 4 / 3
# Launching kernels and gathering weights cost each micro-batch this many tokens on a GPU. It is not measured.
MICRO_BATCH_OVERHEAD = 1024


@dataclass(frozen=True)
class Workload:
    """The size of a run's data, from which the planner compares the cost of token budgets."""

    prompt_tokens: float | None = None
    """The mean length of a prompt, or None to assume the limit. In SFT it is the mean length of a row."""
    steps: int = 1
    """The number of steps in the run."""

    def group(self, config: Config) -> tuple[float, float, int]:
        """Return the tokens of a prompt, those of a response at its limit, and the number of responses per prompt."""
        if config.supervised:
            return 0, min(self.prompt_tokens or math.inf, config.context_length), 1
        prompt = min(self.prompt_tokens or math.inf, config.data.max_prompt_length)
        return prompt, min(config.data.max_response_length, config.context_length - prompt), config.rollout.n

    def group_tokens(self, config: Config) -> float:
        """Return the token budget per device at which a prompt is computed only once."""
        prompt, response, samples = self.group(config)
        tokens = prompt + samples * (response + GATHERED_KEY * prompt)
        return tokens / config.actor.fsdp_config.ulysses_sequence_parallel_size

    def relative_work(self, config: Config, budget: int, checkpointing: bool, is_packable: bool = True) -> float:
        """Return the work of an update, relative to one that computes each token once.

        A group that is split over several micro-batches repeats its prompt in each.
        """
        prompt, response, samples = self.group(config)
        max_rows = (row_cap(config, UPDATE_KEYS["actor"]) if is_packable else 1) or math.inf
        ranks = config.actor.fsdp_config.ulysses_sequence_parallel_size
        micro_batch_tokens = max(min(budget * ranks, max_rows * (prompt + response)), prompt + response)
        rows_in_budget = (budget * ranks - prompt) // (response + GATHERED_KEY * prompt)
        prompt_copies = math.ceil(samples / max(1, min(rows_in_budget, max_rows)))
        repetition = (prompt_copies * prompt + samples * response) / (prompt + samples * response)
        overhead = 1 + MICRO_BATCH_OVERHEAD * ranks / micro_batch_tokens
        return repetition * overhead * (CHECKPOINTING_WORK if checkpointing else 1)
