"""One row of a data file, understood."""

from typing import Any, NamedTuple

from config.schema import DataConfig


class Example(NamedTuple):
    place: str
    """Its file and row, for messages."""
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]

    def sample(self, response: str) -> dict[str, Any]:
        """The arguments of a reward function."""
        return {
            "data_source": self.data_source,
            "solution_str": response,
            "ground_truth": self.ground_truth,
            "extra_info": self.extra_info,
        }


def read_example(place: str, row: dict[str, Any], config: DataConfig) -> Example:
    """A ValueError names the column and what is wrong with it."""
    messages = row.get(config.prompt_key)
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"column {config.prompt_key} must be a list of messages. Check data.prompt_key.")
    ground_truth = (row.get("reward_model") or {}).get("ground_truth")
    return Example(place, messages, row.get(config.reward_fn_key) or "", ground_truth, row.get("extra_info") or {})
