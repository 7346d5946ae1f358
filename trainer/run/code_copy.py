"""Copy the user's files, without their secrets and within a limit of size."""

import hashlib
import json
from pathlib import Path

from config.secrets import redacted
from config.secrets_in_code import code_without_secrets
from tandem_internal.paths import DIGEST_MARK, SOURCE_MARK
from tandem_internal.private_files import is_private, slow_digest
from trainer.storage.provenance import CodeFile

LARGEST_FILE = 2**18
LARGEST_TOTAL = 2**21
MOST_FILES = 300
MOST_HASHED_BYTES = 2**22
FURTHER_FILES = "further files"


class CodeCopy:
    """The user's files as they were when it was made."""

    def __init__(self, files: dict[str, Path]) -> None:
        self._files: dict[str, tuple[Path, bytes, bool]] = {}
        """Each file's path, its content or else a hash of it, and which of the two that is."""
        room, further = LARGEST_TOTAL, []
        for name, path in files.items():
            content = _content_of(path)
            if len(self._files) == MOST_FILES:
                further.append(name.encode(errors="replace") + _hash(content))
                continue
            is_kept = len(content) <= min(room, LARGEST_FILE) and b"\0" not in content
            self._files[name] = path, content if is_kept else _hash(content), is_kept
            room -= len(content) if is_kept else 0
        if further:
            rest = Path(f"{len(further):,} files")
            self._files[FURTHER_FILES] = rest, _hash(b"".join(further)), False

    def without_secrets(self) -> dict[str, CodeFile]:
        """Return the files. Call it late, when the run has learnt which values are secret."""
        return {redacted(name): _stored(*file) for name, file in self._files.items()}


def _content_of(path: Path) -> bytes:
    """Return a file's content, or the source of the functions that `tandem` has pickled in it."""
    try:
        with path.open("rb") as file:
            content = file.read(MOST_HASHED_BYTES)
        if len(content) == MOST_HASHED_BYTES:
            content += str(path.stat().st_size).encode()
    except OSError as error:
        return f"This file could not be read ({error.strerror}).".encode()
    _, mark, rest = content.partition(f"\n{SOURCE_MARK}".encode())
    if mark and content.startswith(DIGEST_MARK.encode()):
        return json.loads(rest.partition(b"\n")[0]).encode(errors="replace")
    return content


def _stored(path: Path, content: bytes, is_kept: bool) -> CodeFile:
    shown_path = redacted(str(path))
    if is_private(path):
        return CodeFile(shown_path, slow_digest(content), None)
    if not is_kept:
        return CodeFile(shown_path, content.hex(), None)
    written = content.decode(errors="backslashreplace")
    text = code_without_secrets(written, is_python=path.suffix == ".py")
    of_hidden = "" if text == written else slow_digest(content)
    return CodeFile(shown_path, _hash(text.encode()).hex() + of_hidden, text)


def _hash(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=6).digest()
