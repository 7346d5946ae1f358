"""Install the agent harnesses that the slow tests train, each into a folder of its own.

They share no environment, so that their dependencies cannot change Tandem's or each other's.
"""

import shutil
import subprocess
import sys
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
# The tests compare Tandem's reader of task folders with this, which needs Python 3.12 or later.
HARBOR = "harbor"
REQUIREMENTS = PACKAGES | {HARBOR: "harbor==0.26.0 dockerfile-parse"}


def is_installed(name: str) -> bool:
    record = HARNESSES / name / "installed.txt"
    return record.exists() and record.read_text() == REQUIREMENTS[name]


def newer_python() -> str | None:
    """Return a Python of version 3.12 or later, if there is one that starts."""
    programs = filter(None, map(shutil.which, ("python3.12", "python3.13", "python3.14")))
    started = (subprocess.run([program, "-V"], capture_output=True) for program in programs)
    return next((done.args[0] for done in started if not done.returncode), None)


def install(name: str) -> None:
    """Leave the harness's programs in its folder's `bin`."""
    folder = HARNESSES / name
    shutil.rmtree(folder, ignore_errors=True)
    if name in FROM_NPM:
        command = ["npm", "install", "--global", f"--prefix={folder}", "--no-audit", "--no-fund"]
    else:
        base = newer_python() if name == HARBOR else sys.executable
        subprocess.run([str(base), "-m", "venv", "--without-pip", folder], check=True)
        python = folder / "bin" / "python"
        command = [sys.executable, "-m", "pip", f"--python={python}", "install", "--quiet"]
    subprocess.run([*command, *REQUIREMENTS[name].split()], check=True)
    # It comes last, so that an install that was interrupted is done again.
    (folder / "installed.txt").write_text(REQUIREMENTS[name])


def main() -> None:
    for name, package in REQUIREMENTS.items():
        if name in FROM_NPM and not shutil.which("npm"):
            print(f"Leaving out {package}, whose tests will be skipped. Install Node.js to get it.")
        elif name == HARBOR and not (is_installed(name) or newer_python()):
            print(f"Leaving out {package}, whose tests will be skipped. It needs python3.12.")
        elif not is_installed(name):
            print(f"Installing {package}", flush=True)
            install(name)


if __name__ == "__main__":
    main()
