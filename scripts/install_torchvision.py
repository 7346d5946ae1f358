"""Install torchvision into a folder of its own, for the tests of Qwen-VL on vLLM, which imports it.

PyPI's build does not import beside every build of torch, since it registers stand-ins for operators
that then fail to load. The tests need none of them, so they are taken out. Tandem itself does not
use torchvision.
"""

import re
import subprocess
import sys
from pathlib import Path

FOLDER = Path(sys.prefix, "torchvision")


def main() -> None:
    if not FOLDER.exists():
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*install, f"--target={FOLDER}", "torchvision==0.28.0"], check=True)
        file = FOLDER / "torchvision" / "_meta_registrations.py"
        file.write_text(re.sub(r"(?m)^@torch\.library\.register_fake.*\n", "", file.read_text()))


if __name__ == "__main__":
    main()
