"""Recognise credentials, and keep them out of all that Tandem stores or shows."""

import json
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any
from urllib.parse import quote

HIDDEN = "<hidden>"
SHORTEST_SECRET = 6
SECRET_WORD = re.compile(
    r"(\w*(api|access|auth|secret|private|license|app|ai))?keys?|\w*token|(api|access|auth)tokens|\w*secrets?"
    r"|\w*passw(or)?ds?|pass|passphrase|passcode|pwd?|pat|credentials?|creds|o?auth|authori[sz]ation|authentication"
    r"|bearer|cookies?|jwt|signature|sig|dsn|webhook"
)
# The patterns that search large texts begin with fixed characters, which `re` finds many times
# sooner.
LOGIN_IN_URL = re.compile(r"://([^/\s]+)@")
URL_PARAMETER = re.compile(r"([?&#;]([\w.-]+)=)([^&#\s\"'\\]+)")
BEARER = re.compile(r"""Bearer (?![a-z]+\s)[^\s"']{8,}""")
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*["']?(?:(?:Bearer|Basic) )?(?=([^\s"'&;,]+))"""
)
OPTION = re.compile(r"""(?<!\S)--([\w.-]+)\s+["']?(?=([^\s"'-][^\s"']*))""")
# A key has a long run of letters and digits, unlike a name such as hf_Qwen2.5-7B-Instruct.
# Without a digit it is longer than a name such as sk_GradientBoostingClassifier.
PREFIXED_KEY = r"(?=[\w-]{0,200}\d|[A-Za-z]{32})[\w-]{0,80}[A-Za-z\d]{16}[\w-]*"
KNOWN_FORMATS = [
    re.compile(rf"{start}(?<!\w{start}){rest}")
    for start, rest in {
        "sk": f"[-_]{PREFIXED_KEY}",
        "gh": f"[pousr]_{PREFIXED_KEY}",
        "xox": f"[abp]-{PREFIXED_KEY}",
        **dict.fromkeys(("hf_", "github_pat_", "gsk_", "xai-"), PREFIXED_KEY),
        **dict.fromkeys(("AIza", "AKIA"), r"[\w.-]{16,}"),
    }.items()
]
# A task may hand out such tokens, or any JSON in base64. So in data, only the job's own are
# secrets.
WEB_TOKEN = re.compile(r"eyJ(?<!\weyJ)[\w.-]{16,}")
MARKUP = re.compile(r"<.*>")
PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")
_remembered: set[str] = set()


@lru_cache(maxsize=4096)
def is_secret_name(name: str) -> bool:
    """Return whether a name such as `api_keys.judge` or `X-Auth` suggests a credential."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)]
    return any(map(SECRET_WORD.fullmatch, [*words, *map("".join, pairwise(words))]))


def is_hub_name(value: str) -> bool:
    """Return whether a value is owner/name, without a key's long run of letters and digits."""
    looks_random = any(
        len(run) >= 32 or not run.isalpha() for run in re.findall(r"[A-Za-z\d]{12,}", value)
    )
    return bool(re.fullmatch(r"[\w.-]+/[\w.-]+", value)) and not looks_random


def remember(value: Any) -> None:
    """Hide this value wherever it appears from now on, unless it could be an ordinary word."""
    # A server quotes a key without its scheme.
    text = re.sub(r"^(Bearer|Basic|Token) ", "", str(value))
    if _is_distinctive(text):
        _remembered.add(text)


def remembered() -> list[str]:
    """Return the values that this process hides, for another one to `remember`."""
    return sorted(_remembered)


def without_assigned_secrets(text: str) -> str:
    """Return a value without the secrets that it names, as in `password=abc` or `--token abc`."""
    for secret in (*_in_urls(text), *WEB_TOKEN.findall(text)):
        remember(secret)
    for pattern in (ASSIGNMENT, OPTION):
        secrets = [found for found in pattern.finditer(text) if is_secret_name(found[1])]
        for found in reversed(secrets):  # From the end, so that the earlier places stay valid.
            remember(found[2])
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    return text


class KnownSecrets:
    """The secrets of this process's config and variables as they are now, and keys by format.

    Unlike `redacted`, it leaves alone what only looks like a credential, so it suits text that may
    be trained on.
    """

    def __init__(self) -> None:
        self._values = _spellings(frozenset(_remembered), tuple(os.environ.items()))

    def found_in(self, text: str) -> list[str]:
        """Return the secrets that a text holds."""
        keys = [key for pattern in KNOWN_FORMATS for key in pattern.findall(text)]
        return [value for value in self._values if value in text] + keys

    def hide(self, value: Any) -> Any:
        """Return a text, or nested lists and dicts of texts, without the secrets."""
        if isinstance(value, dict):
            return {self.hide(name): self.hide(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.hide, value))
        if not isinstance(value, str) or len(value) < SHORTEST_SECRET:
            return value
        for secret in self._values:
            value = value.replace(secret, HIDDEN)
        for pattern in KNOWN_FORMATS:
            value = pattern.sub(HIDDEN, value)
        return value


def redacted(text: str) -> str:
    """Return a message without known secrets, or what looks like one in a URL or header."""
    text = WEB_TOKEN.sub(HIDDEN, KnownSecrets().hide(text))
    text = URL_PARAMETER.sub(
        lambda found: found[1] + HIDDEN if is_secret_name(found[2]) else found[0], text
    )
    text = LOGIN_IN_URL.sub(f"://{HIDDEN}@", text)
    return BEARER.sub(f"Bearer {HIDDEN}", text)


def unresolved(value: Any, variables: list[str]) -> Any:
    """Return a value with `${oc.env:NAME}` in place of what it has taken from these variables."""
    names = {os.environ[name]: name for name in variables if os.environ.get(name)}
    if value is not None and str(value) in names:
        return f"${{oc.env:{names[str(value)]}}}"
    if not isinstance(value, str) or not names:
        return value
    # A variable that `oc.decode` has read as a list or a mapping has several values in it.
    if len(value) > 3 and any(text.startswith(("[", "{")) and value in text for text in names):
        return HIDDEN
    pattern = "|".join(
        re.escape(text) for text in sorted(names, key=len, reverse=True) if len(text) > 3
    )
    return (
        re.sub(pattern, lambda found: f"${{oc.env:{names[found[0]]}}}", value) if pattern else value
    )


def resolved(value: Any) -> Any:
    """Undo `unresolved` with the variables that are set now."""
    if isinstance(value, list):
        return list(map(resolved, value))
    if not isinstance(value, str):
        return value
    return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), value)


def secrets_in_variable(name: str, value: str) -> list[str]:
    """Return the credentials in a variable, or its whole value if its name suggests one."""
    candidates = [value] if is_secret_name(name) else []
    return list(filter(_is_distinctive, [*candidates, *_in_urls(value), *WEB_TOKEN.findall(value)]))


def _in_urls(text: str) -> Iterator[str]:
    if "://" in text:
        yield from (login.partition(":")[2] for login in LOGIN_IN_URL.findall(text))
        yield from (value for _, name, value in URL_PARAMETER.findall(text) if is_secret_name(name))


@lru_cache(maxsize=1)
def _spellings(given: frozenset[str], environment: tuple[tuple[str, str], ...]) -> list[str]:
    """Return each secret as it is, as JSON and a URL would quote it, and by line.

    The longest come first.
    """
    secrets = given.union(*(secrets_in_variable(*variable) for variable in environment))
    spellings = set(secrets)
    for secret in secrets:
        spellings |= {json.dumps(secret)[1:-1], quote(secret, safe="", errors="replace")}
        spellings |= set(filter(_is_distinctive, secret.splitlines()))
    return sorted(spellings, key=len, reverse=True)


def _is_distinctive(value: str) -> bool:
    """Return whether a value is no path, no word and no token such as <|end_of_solution|>."""
    if value.startswith(("/", "~", "./")) or MARKUP.fullmatch(value):
        return False
    mixes_digits = bool(re.search(r"\d", value)) and not value.isdigit()
    return len(value) >= 16 or (len(value) >= SHORTEST_SECRET and mixes_digits)
