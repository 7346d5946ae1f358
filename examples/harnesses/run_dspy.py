"""Runs one episode of DSPy's ReAct. Start it with a Python that has `dspy`."""

import os

from episode import run_episode, shell


def solve(task: str) -> None:
    import dspy

    # A reply from the cache was not sampled in this episode, so there would be nothing to train.
    model = dspy.LM("openai/policy", api_base=os.environ["OPENAI_BASE_URL"], cache=False)
    dspy.configure(lm=model)
    dspy.ReAct("task -> summary", tools=[shell])(task=task)


run_episode(solve)
