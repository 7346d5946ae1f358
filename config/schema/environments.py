"""What an environment may set for itself, and its share of the batches.

An environment is written as `environments.<name>.<key>`, where the key is one of a run's.
"""

import functools
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from config.key_patterns import matches
from config.schema.fields import setting
from config.schema.keys import REWARD_MODEL, ROLLOUT

ENVIRONMENTS, WEIGHT = "environments", "weight"
OWN_KEYS = [
    "{data,reward}.*",
    f"{ROLLOUT}.{{n,temperature,top_p,top_k,max_model_len,ignore_eos,max_concurrent_episodes}}",
    f"{ROLLOUT}.{{val_kwargs,multi_turn,agent}}.*",
    "algorithm.{filter_groups,rollout_budget}.*",
]
RUN_KEYS = [
    "data.{train_batch_size,gen_batch_size,min_pixels,max_pixels}",
    f"{REWARD_MODEL}.{{fsdp_config.*,forward_*,use_dynamic_bsz}}",
]
"""The exceptions to `OWN_KEYS`."""


@dataclass(frozen=True)
class EnvironmentConfig:
    """The one key that only an environment has."""

    weight: float = setting(1.0, at_least=0, at_most=1e9)
    """The environment's share of each batch, relative to the others; with 0 it only validates."""


def is_own_key(key: str) -> bool:
    """Return whether an environment may differ from the run in this setting."""
    return matches(key, OWN_KEYS) and not matches(key, RUN_KEYS)


def split_key(key: str) -> tuple[str, str]:
    """Return the environment that a key belongs to, or no name, and the rest of the key."""
    section, _, rest = key.partition(".")
    name, _, own = rest.partition(".")
    return (name, own) if section == ENVIRONMENTS and name else ("", key)


def key_in(name: str, key: str) -> str:
    """Return an environment's spelling of a key. A run of one has no name."""
    return f"{ENVIRONMENTS}.{name}.{key}" if name else key


class Share(NamedTuple):
    """One environment's part of a run's prompts, which depends on nothing but the weights."""

    weights: tuple[float, ...] = (1.0,)
    number: int = 0

    def among(self, prompts: int) -> int:
        """Return how many of the run's first `prompts` are this environment's."""
        return _apportioned(self.weights, max(0, prompts))[self.number]

    @property
    def fraction(self) -> float:
        return self.weights[self.number] / (sum(self.weights) or 1)


@functools.lru_cache(maxsize=256)
def _apportioned(weights: tuple[float, ...], prompts: int) -> list[int]:
    """Divide by Sainte-Laguë's method, which is exact where it can be and never takes back.

    `Mixture` orders data sets by the same method, but rounds a weight such as 1/3 to a simple ratio
    first. The two then break ties differently, and stored runs depend on each.
    """
    exact = [Fraction(str(weight)) for weight in weights]
    if not (total := sum(exact)):
        return [0] * len(weights)
    # No count is ever this far below its quota.
    counts = [max(0, prompts * weight // total - len(weights)) for weight in exact]
    for _ in range(prompts - sum(counts)):
        claims = [weight / (2 * count + 1) for weight, count in zip(exact, counts, strict=True)]
        counts[claims.index(max(claims))] += 1
    return counts


@dataclass(frozen=True)
class Membership:
    """An environment's place among those of its run. A run of one has the defaults."""

    name: str = ""
    share: Share = Share()
    files: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Each environment's name, with the data that it reads."""
    any_validates: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.files]

    def readers_of(self, pattern: str) -> list[str]:
        """Return the environments that list this entry of data."""
        return [name for name, patterns in self.files if pattern in patterns]

    def about(self, text: str) -> str:
        """Return a message that says which environment it concerns."""
        return f"{ENVIRONMENTS}.{self.name}: {text}" if self.name else text
