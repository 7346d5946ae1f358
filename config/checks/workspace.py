"""Find the settings of a workspace that cannot work together."""

import re
from collections.abc import Iterator

from config.schema import ROLLOUT, Config, WorkspaceConfig

AGENT = f"{ROLLOUT}.agent"
KEY = f"{AGENT}.workspace"
QUOTED = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'[^']*'""", re.DOTALL)
BARE_TASK = re.compile(r"(?<!=)\$\{?TASK\b|(?<=\s)-[\w-]+=\$\{?TASK\b")


def workspace_conflicts(config: Config) -> Iterator[str]:
    agent = config.rollout.agent
    workspace = agent.workspace
    if not workspace.enable:
        # A note would not do, since the command would then run on the bare host.
        if workspace != WorkspaceConfig() and f"{KEY}.enable" not in config.given:
            yield f"The settings of {KEY} would be ignored. Set {KEY}.enable=true."
        return
    if not agent.command:
        yield f"A workspace is where a command runs. Set {AGENT}.command."
    elif BARE_TASK.search(QUOTED.sub("''", agent.command)):
        yield f'{AGENT}.command: the shell would split the task into words. Write "$TASK".'
    if agent.printed_score:
        yield (
            f"In a workspace, the model can print any score. Remove {AGENT}.printed_score, and "
            f"set {KEY}.verifier."
        )
    if workspace.tests and not workspace.verifier:
        yield f"Nothing would run the files in {KEY}.tests. Set {KEY}.verifier."
