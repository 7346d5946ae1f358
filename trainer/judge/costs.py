"""Count what a judge's verdicts have taken."""

from collections import Counter

from rollout.batch import Batch
from trainer.monitoring.metrics import Metrics

COST = "judge_cost"
"""The field with the counts of a call. Of the episodes that share a call, one has it."""
COUNTS = (
    "calls",
    "prompt_tokens",
    "completion_tokens",
    "unreadable_replies",
    "shortened_responses",
    "split_groups",
)
CALLS, PROMPT_TOKENS, COMPLETION_TOKENS, UNREADABLE_REPLIES, SHORTENED, SPLIT_GROUPS = COUNTS


def judge_costs(batch: Batch, prefix: str = "") -> Metrics:
    """Return the totals of these episodes, or nothing if no judge has seen them."""
    # A user's reward function may have a field of this name too.
    if not (costs := [one for one in batch.extras.get(COST, ()) if isinstance(one, dict)]):
        return {}
    totals: Counter[str] = Counter()
    for cost in costs:
        totals.update(cost)
    return {f"{prefix}judge/{name}": totals[name] for name in COUNTS}
