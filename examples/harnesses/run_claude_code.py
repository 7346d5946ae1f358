"""Runs one episode of Claude Code. It needs `claude` on the PATH."""

import os

from episode import run_episode, run_program

OPTIONS = [
    "--print",
    "--no-session-persistence",
    # Nobody is there to ask, so any other tool that needs permission is denied.
    "--permission-mode=dontAsk",
    "--allowed-tools=Bash,Read,Edit,Write",
    # Without the folder's name in it, the system prompt is computed once for all episodes.
    "--exclude-dynamic-system-prompt-sections",
]


def solve(task: str) -> None:
    # This turns off telemetry, error reports and the updater.
    os.environ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC"] = "1"
    run_program("claude", *OPTIONS, stdin=task)


run_episode(solve)
