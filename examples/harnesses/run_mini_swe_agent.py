"""Runs one episode of mini-swe-agent. It needs `mini` on the PATH."""

import os

from episode import run_episode, run_program

SETTINGS = {
    # It would otherwise ask its first-time questions, and fail on a model without a price.
    "MSWEA_CONFIGURED": "true",
    "MSWEA_COST_TRACKING": "ignore_errors",
}
# The `default` agent is the one that never waits for a person.
OPTIONS = ["--model=openai/policy", "--agent-class=default"]


def solve(task: str) -> None:
    os.environ.update(SETTINGS)
    run_program("mini", *OPTIONS, f"--task={task}")


run_episode(solve)
