"""The limits on a micro-batch, and the config keys that set them."""

from dataclasses import dataclass
from typing import NamedTuple

from config.compat.older_names import GLOBAL_MICRO_BATCH_KEYS
from config.schema import ACTOR, REF, REWARD_MODEL, ROLLOUT, Config

TOKEN_BUDGET = {"cuda": 16384, "cpu": 1024}
# A role's keys are these prefixes, followed by `_max_token_len_per_gpu` or
# `_micro_batch_size_per_gpu`.
UPDATE_KEYS = {"actor": f"{ACTOR}.ppo", "critic": "critic.ppo"}
FORWARD_KEYS = {
    "actor": f"{ROLLOUT}.log_prob",
    "ref": f"{REF}.log_prob",
    "critic": "critic.log_prob",
    "reward": f"{REWARD_MODEL}.forward",
}


def budget_key(prefix: str) -> str:
    return f"{prefix}_max_token_len_per_gpu"


BUDGET_KEYS = [budget_key(prefix) for prefix in (*UPDATE_KEYS.values(), *FORWARD_KEYS.values())]


def row_cap(config: Config, prefix: str) -> int | None:
    """Return the most sequences that a micro-batch may have, if the config limits them."""
    is_lifted = config.value(GLOBAL_MICRO_BATCH_KEYS[f"{prefix}_micro_batch_size"])
    return None if is_lifted else config.value(f"{prefix}_micro_batch_size_per_gpu")


class Limit(NamedTuple):
    """The most tokens per device, and the most sequences, of a micro-batch."""

    tokens: int | None
    rows: int | None


@dataclass(frozen=True)
class Budgets:
    """Each role's limits for forward passes and for updates."""

    forward: dict[str, Limit]
    update: dict[str, Limit]
    largest_cpu_budget: int
    """Where `tokens` is None, which it is only on a CPU, a micro-batch may grow to this to keep a
    group together."""

    @staticmethod
    def of(config: Config, largest_cpu_budget: int = TOKEN_BUDGET["cpu"]) -> "Budgets":
        default = TOKEN_BUDGET["cuda"] if config.trainer.device == "cuda" else None

        def limit(prefix: str) -> Limit:
            return Limit(config.value(budget_key(prefix)) or default, row_cap(config, prefix))

        forward = {role: limit(prefix) for role, prefix in FORWARD_KEYS.items()}
        update = {role: limit(prefix) for role, prefix in UPDATE_KEYS.items()}
        forward["critic"] = Limit(
            forward["critic"].tokens, forward["critic"].rows or update["critic"].rows
        )
        return Budgets(forward, update, largest_cpu_budget)


class MicroBatchSizes(NamedTuple):
    """The largest micro-batch of a call, and its longest sequence, both in tokens per device."""

    largest: int
    longest_row: int
