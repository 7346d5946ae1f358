"""Runs one episode of the Codex CLI. It needs `codex` on the PATH."""

import os
import tempfile
from pathlib import Path

from episode import run_episode, run_program

CONFIG = """
model = "policy"
model_provider = "tandem"
approval_policy = "never"
# A login shell may reset the PATH, on which Codex has put apply_patch.
allow_login_shell = false
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.tandem]
name = "Tandem"
base_url = "{base_url}"
env_key = "OPENAI_API_KEY"
wire_api = "responses"
# Otherwise Codex asks again when a reply is cut off.
stream_max_retries = 0
"""
OPTIONS = ["--strict-config", "--skip-git-repo-check", "--ephemeral", "--sandbox=workspace-write"]


def solve(task: str) -> None:
    # With its own folder under /tmp, Codex would not give the model its apply_patch command.
    with tempfile.TemporaryDirectory(dir="/var/tmp", ignore_cleanup_errors=True) as settings:
        config = CONFIG.format(base_url=os.environ["OPENAI_BASE_URL"])
        Path(settings, "config.toml").write_text(config)
        os.environ["CODEX_HOME"] = settings
        run_program("codex", "exec", *OPTIONS, "-", stdin=task)


run_episode(solve)
