"""Recognise the files that are likely to hold credentials, of which a run keeps only a digest."""

import hashlib
import re
from pathlib import Path

PRIVATE_FILE = re.compile(
    r"^\.|^id_|\.(env|pem|key)$|secret|credential|passw|^(api_?)?(key|token)s?(\.|$)", re.IGNORECASE
)
# This must be the folder's whole name, since a project may well be called `secret_word`.
PRIVATE_FOLDER = re.compile(r"secrets?|credentials?", re.IGNORECASE)


def is_private(file: Path) -> bool:
    return bool(PRIVATE_FILE.search(file.name) or PRIVATE_FOLDER.fullmatch(file.parent.name))


def slow_digest(content: bytes) -> str:
    """Return a digest that shows a change, and is too slow and short to give a secret away."""
    return hashlib.scrypt(content, salt=b"code", n=2**14, r=8, p=1, dklen=2).hex()
