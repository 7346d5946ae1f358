"""Runs one episode of a Pydantic AI agent. Its Python needs `pydantic-ai-slim[openai]`."""

from dataclasses import dataclass

from episode import run_episode, shell


@dataclass
class Report:
    summary: str


def solve(task: str) -> None:
    from pydantic_ai import Agent

    Agent("openai:policy", tools=[shell], output_type=Report).run_sync(task)


run_episode(solve)
