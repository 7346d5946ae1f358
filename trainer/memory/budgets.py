"""The limits on a micro-batch, and the config keys that set them."""

from dataclasses import dataclass
from typing import NamedTuple

from config.compat.older_names import GLOBAL_MICRO_BATCH_KEYS
from config.schema import Config
from workers.roles import Roles, trained_roles

TOKEN_BUDGET = {"cuda": 16384, "cpu": 1024}


def token_budget_key(prefix: str) -> str:
    return f"{prefix}_max_token_len_per_gpu"


def row_cap(config: Config, prefix: str) -> int | None:
    """Return the most sequences that a micro-batch may have, if the config limits them."""
    is_lifted = config.value(GLOBAL_MICRO_BATCH_KEYS[f"{prefix}_micro_batch_size"])
    return None if is_lifted else config.value(f"{prefix}_micro_batch_size_per_gpu")


class MicroBatchLimit(NamedTuple):
    """The most tokens per device, and the most sequences, of a micro-batch."""

    tokens: int | None
    rows: int | None


@dataclass(frozen=True)
class MicroBatchLimits:
    """Each role's limits for forward passes and for updates."""

    forward: dict[str, MicroBatchLimit]
    update: dict[str, MicroBatchLimit]
    largest_cpu_budget: int
    """Where `tokens` is None, which it is only on a CPU, a micro-batch may grow to this to keep a
    group together."""

    @staticmethod
    def of(
        config: Config, roles: Roles, largest_cpu_budget: int = TOKEN_BUDGET["cpu"]
    ) -> "MicroBatchLimits":
        default_tokens = TOKEN_BUDGET["cuda"] if config.trainer.device == "cuda" else None

        def limit(prefix: str, default_rows: int | None = None) -> MicroBatchLimit:
            tokens = config.value(token_budget_key(prefix)) or default_tokens
            return MicroBatchLimit(tokens, row_cap(config, prefix) or default_rows)

        update = {name: limit(role.keys.update) for name, role in trained_roles(roles).items()}
        # As in verl, a value model's forward pass takes the update's rows unless it has its own.
        rows = {name: update[name].rows for name in update if roles[name].kind == "value"}
        forward = {name: limit(role.keys.forward, rows.get(name)) for name, role in roles.items()}
        return MicroBatchLimits(forward, update, largest_cpu_budget)


class PlannedPass(NamedTuple):
    """A model's pass with its largest micro-batch and its longest row, in tokens per device."""

    model: str
    is_update: bool
    largest: int
    longest_row: int
