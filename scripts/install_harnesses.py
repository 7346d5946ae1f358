"""Install the agent harnesses that the slow tests train, each into a folder of its own.

They share no environment, so that their dependencies cannot change Tandem's or each other's.
"""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

HARNESSES = Path(sys.prefix, "harnesses")
FROM_NPM = {
    "codex": "@openai/codex@0.177.4",
    "claude_code": "@anthropic-ai/claude-code@2.1.358",
}
FROM_PYPI = {
    "mini_swe_agent": "mini-swe-agent==2.4.6",
    "smolagents": "smolagents[openai]==1.26.0",
    "pydantic_ai": "pydantic-ai-slim[openai]==2.85.0",
    "dspy": "dspy==3.5.1",
}
PACKAGES = FROM_NPM | FROM_PYPI


def is_installed(name: str) -> bool:
    record = HARNESSES / name / "installed.txt"
    return record.exists() and record.read_text() == PACKAGES[name]


def install(name: str) -> None:
    """Leave the harness's programs in its folder's `bin`."""
    folder = HARNESSES / name
    shutil.rmtree(folder, ignore_errors=True)
    if name in FROM_NPM:
        command = ["npm", "install", "--global", f"--prefix={folder}", "--no-audit", "--no-fund"]
    else:
        venv.create(folder, symlinks=True)
        python = folder / "bin" / "python"
        command = [sys.executable, "-m", "pip", f"--python={python}", "install", "--quiet"]
    subprocess.run([*command, PACKAGES[name]], check=True)
    # It comes last, so that an install that was interrupted is done again.
    (folder / "installed.txt").write_text(PACKAGES[name])


def main() -> None:
    for name, package in PACKAGES.items():
        if name in FROM_NPM and not shutil.which("npm"):
            print(f"Leaving out {package}, whose tests will be skipped. Install Node.js to get it.")
        elif not is_installed(name):
            print(f"Installing {package}", flush=True)
            install(name)


if __name__ == "__main__":
    main()
