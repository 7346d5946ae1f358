"""Read the file in which a verifier has left its reward."""

import json
import math

from rollout.chat.interface import AgentFailedError
from rollout.environments.workspaces.task import KEY

# The step prints the file itself, so the node never follows a link that the model has left there.
PRINT_REWARD = """
for name in reward.json reward.txt; do
  if [ -e "$REWARD_DIR/$name" ]; then echo "$name"; cat "$REWARD_DIR/$name"; break; fi
done
"""


def read_reward(printed: str, score_key: str) -> float | dict[str, float]:
    """Return the score or, if the file has several numbers, all of them with the score."""
    name, _, text = printed.partition("\n")
    if name not in ("reward.json", "reward.txt"):
        raise AgentFailedError("The verifier wrote neither reward.txt nor reward.json.")
    try:
        rewards = json.loads(text) if name == "reward.json" else {score_key: float(text)}
        is_valid = bool(rewards) and all(map(math.isfinite, rewards.values()))
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        is_valid = False
    if not is_valid:
        form = "names with finite numbers" if name == "reward.json" else "one finite number"
        raise AgentFailedError(f"The verifier's {name} must hold {form}, not {text!r:.100}.")
    numbers = {key: float(value) for key, value in rewards.items()}
    if len(numbers) == 1:
        return numbers.popitem()[1]
    if score_key not in numbers:
        raise AgentFailedError(
            f"The verifier's reward.json has no {score_key!r}. Name one of "
            f"{', '.join(numbers):.200} in {KEY}.score_key."
        )
    return numbers | {"score": numbers[score_key]}
