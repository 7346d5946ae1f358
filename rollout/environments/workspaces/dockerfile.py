"""Read the part of a Dockerfile that a runtime can follow without building an image."""

import json
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

WITHOUT_EFFECT = {"CMD", "LABEL", "EXPOSE", "MAINTAINER", "STOPSIGNAL", "HEALTHCHECK"}
"""Harbor replaces the image's command, and Tandem starts no container that these describe."""
ASSIGNMENT = re.compile(r"""[A-Za-z_]\w*=(?:"[^"`\\]*"|'[^']*'|[\w${}:/.,=+@%-])*""")
# These are options, here-documents, variables, patterns, quotes and URLs.
NOT_A_PLAIN_PATH = re.compile(r"^--|^<<|[$*?\[\\\"']|://")


@dataclass
class Dockerfile:
    """A base image, and the files and variables that are added to it."""

    base: str | None = None
    workdir: str | None = None
    copies: list[tuple[Path, str]] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)
    others: set[str] = field(default_factory=set)
    """The instructions that take a build."""


def read_dockerfile(context: Path) -> Dockerfile:
    """Read the Dockerfile in this folder."""
    file = Dockerfile()
    for instruction, text in _instructions((context / "Dockerfile").read_text()):
        if instruction == "FROM":
            is_plain = file.base is None and not NOT_A_PLAIN_PATH.search(text)
            file = Dockerfile(text.split()[0], others=set() if is_plain else {"FROM"})
        elif not (instruction in WITHOUT_EFFECT or _follow(file, instruction, text, context)):
            file.others.add(instruction)
    if file.copies and (context / ".dockerignore").exists():
        file.others.add(".dockerignore")
    return file


def _instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = (line for line in text.splitlines() if line.strip()[:1] not in ("", "#"))
    joined = re.sub(r"\\[ \t]*\n", "", "\n".join(lines))
    # The lines of a here-document are no instructions.
    joined = re.sub(r"(?ms)(<<-?[\"']?(\w+)[\"']?[^\n]*)\n.*?^\s*\2$", r"\1", joined)
    for line in joined.splitlines():
        if len(words := line.split(maxsplit=1)) == 2:
            yield words[0].upper(), words[1].strip()


def _follow(file: Dockerfile, instruction: str, text: str, context: Path) -> bool:
    """Add an instruction to the file, and return whether that was possible."""
    if instruction == "WORKDIR":
        is_plain = not NOT_A_PLAIN_PATH.search(text)
        file.workdir = _absolute(text, file.workdir) if is_plain else None
        return file.workdir is not None
    if instruction == "ENV" and not ASSIGNMENT.sub("", text).strip() and "$(" not in text:
        file.exports.append(text)  # In this form, a shell reads it as Docker does.
        return True
    if instruction == "COPY" and (copies := _copies(text, file.workdir, context)):
        file.copies += copies
        return True
    return instruction == "USER" and text in ("root", "0")


def _absolute(path: str, workdir: str | None) -> str | None:
    """Return None for a path that depends on the base image's working folder."""
    joined = posixpath.normpath(posixpath.join(workdir or "", path))
    return joined if joined.startswith("/") else None


def _copies(text: str, workdir: str | None, context: Path) -> list[tuple[Path, str]]:
    words = text.split()
    with suppress(ValueError):
        words = list(map(str, json.loads(text))) if text.startswith("[") else words
    if any(map(NOT_A_PLAIN_PATH.search, words)) or not (target := _absolute(words[-1], workdir)):
        return []
    is_folder = words[-1].endswith("/") or target == workdir
    copies = []
    for name in words[:-1]:
        source = (context / name.lstrip("/")).resolve()
        if not (source.is_relative_to(context) and source.exists()):
            raise ValueError(f"its Dockerfile copies {name}, which is not in {context}")
        keeps_name = is_folder and not source.is_dir()
        copies.append((source, posixpath.join(target, Path(name).name) if keeps_name else target))
    return copies
