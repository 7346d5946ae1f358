"""Read what an agent has said of its episodes: a reward, a failure, or nothing."""

from config.failures import Failure
from reward.function import Result, read_result
from rollout.batch import Batch
from rollout.chat.trace import Trace
from trainer.data.examples import Example

NO_REWARD = Failure(
    "The agent gave no reward, and no built-in scorer can score its row. Set "
    "custom_reward_function.path."
)
ENDED_AT_LIMIT = Failure(
    "The agent ran into a limit on turns or tokens before it gave a reward.", "policy"
)
ENDED_WITH_ECHO = Failure(
    "The command's last line was a score that the model wrote, and not its own.", "policy"
)
NEVER_ASKED = (
    "An agent ended without asking the model, so its episode is left out of all scores; "
    "reward/unsampled_episodes counts these. If its client caches responses, as dspy does by "
    "default, turn that off."
)


class AgentRewards:
    """The reader of a run's traces.

    Without `needs_scores`, an episode may do without any reward.
    """

    def __init__(self, bare_is_acc: bool, needs_scores: bool) -> None:
        self._bare_names = ("score", "acc") if bare_is_acc else ("score",)
        self._needs_scores = needs_scores
        self._agent_gives_rewards = False

    def results(self, batch: Batch, examples: list[Example]) -> dict[int, Result]:
        """Return the results of the rows whose agent has returned a reward, or has failed."""
        if batch.traces is None:
            return {}
        returned = {
            row: read_result(trace.reward, self._bare_names)
            for row, trace in enumerate(batch.traces)
            if trace.reward is not None
        }
        if any(isinstance(result, dict) for result in returned.values()):
            self._agent_gives_rewards = True  # With `|=`, another thread could write back False.
        results: dict[int, Result] = {}
        for row, trace in enumerate(batch.traces):
            if trace.failure:
                results[row] = Failure(
                    trace.failure, "infrastructure" if trace.is_outage else "policy"
                )
            elif not trace.replies:
                trace.note(NEVER_ASKED)
            elif result := returned.get(row) or self._lack_of_reward(trace, examples[row]):
                results[row] = self._with_kind(result)
        return results

    def _lack_of_reward(self, trace: Trace, example: Example) -> Failure | None:
        """Return the failure of an episode whose agent gave nothing, unless it has a scorer."""
        has_no_scorer = example.style == "none" and self._needs_scores and not trace.rewards_turns
        # An episode that keeps its agent from giving a reward must not get another scorer's, which
        # may be kinder.
        if has_no_scorer or self._agent_gives_rewards:
            if trace.ended_at_limit:
                return ENDED_AT_LIMIT
            if trace.ends_with_echo:
                return ENDED_WITH_ECHO
        return NO_REWARD if has_no_scorer else None

    def _with_kind(self, result: Result) -> Result:
        """Blame the policy for a bad or missing reward, if the agent has ever given a good one."""
        if isinstance(result, dict) or result.kind:
            return result
        cause = result.replace("The reward function", "The agent", 1)
        return Failure(cause, "policy" if self._agent_gives_rewards else "infrastructure")
