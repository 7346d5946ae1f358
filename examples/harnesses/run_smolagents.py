"""Runs one episode of a smolagents agent. Start it with a Python that has `smolagents[openai]`.

The agent acts by writing Python, or by calling tools if the argument is `ToolCallingAgent`.
"""

import sys

from episode import run_episode, shell


def solve(task: str) -> None:
    import smolagents

    kind = getattr(smolagents, sys.argv[1] if sys.argv[1:] else "CodeAgent")
    agent = kind(tools=[smolagents.tool(shell)], model=smolagents.OpenAIModel("policy"))
    agent.run(task)


run_episode(solve)
