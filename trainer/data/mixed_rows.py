"""One split of all the environments of a run."""

from dataclasses import dataclass

from rollout.batch import Prompt
from rollout.tokenizer import Tokenizer
from trainer.data.prompts import PromptSet


@dataclass(frozen=True)
class MixedRows:
    """The rows of each environment, by its name. A run of one has one entry, without a name."""

    by_environment: dict[str, PromptSet]

    def __len__(self) -> int:
        return sum(map(len, self.by_environment.values()))

    def of(self, prompt: Prompt) -> PromptSet:
        """Return the rows into which a prompt's `row` points."""
        return self.by_environment[prompt.environment]

    @property
    def trained_count(self) -> int:
        """The number of rows, without those of environments that only validate."""
        return sum(
            len(own) for own in self.by_environment.values() if own.membership.share.fraction
        )

    @property
    def first(self) -> PromptSet:
        """The rows of the first environment that has any, which in a run of one are all."""
        return max(self.by_environment.values(), key=bool)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.first.tokenizer

    @property
    def longest_mean(self) -> float:
        """The largest mean length in tokens that an environment's rows have."""
        return max(rows.mean_length for rows in self.by_environment.values() if len(rows))


def mixed_splits(splits: dict[str, tuple[PromptSet, PromptSet]]) -> tuple[MixedRows, MixedRows]:
    """Return the training and the validation rows, from the two splits of each environment."""
    return (
        MixedRows({name: training for name, (training, _) in splits.items()}),
        MixedRows({name: validation for name, (_, validation) in splits.items()}),
    )
