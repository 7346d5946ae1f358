"""Recognise credentials, and keep them out of all that Tandem stores or shows."""

import os
import re
from itertools import pairwise
from typing import Any

HIDDEN = "<hidden>"
SHORTEST_SECRET = 6
SECRET_WORD = re.compile(
    r"(\w*(api|access|auth|secret|private|license|app|ai))?keys?|\w*token|(api|access|auth)tokens|\w*secrets?"
    r"|\w*passw(or)?ds?|pass|passphrase|passcode|pwd?|pat|credentials?|creds|o?auth|authori[sz]ation|authentication"
    r"|bearer|cookies?|jwt|signature|sig|dsn|webhook"
)
LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_PARAMETER = re.compile(r"(?<=[?&#;])([\w.-]+)=([^&#\s\"']+)")
ASSIGNMENT = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[=:]\s*["']?(?:(?:Bearer|Basic) )?(?=([^\s"'&;,]+))""")
OPTION = re.compile(r"""(?<!\S)--([\w.-]+)\s+["']?(?=([^\s"'-][^\s"']*))""")
# A key has a long run of letters and digits, unlike a name such as hf_Qwen2.5-7B-Instruct.
KNOWN_FORMATS = re.compile(
    r"\b(sk[-_]|hf_|gh[pousr]_|github_pat_|gsk_|xai-|xox[abp]-)[\w-]{0,80}[A-Za-z\d]{16}[\w-]*"
    r"|\b(AIza|AKIA|eyJ)[\w.-]{16,}|(?<=Bearer )(?![a-z]+\s)\S{8,}"
)
PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")
_remembered: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Return whether a name such as `api_keys.judge`, `accessToken` or `X-Auth` suggests a credential."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)]
    return any(map(SECRET_WORD.fullmatch, [*words, *map("".join, pairwise(words))]))


def remember(value: Any) -> None:
    """Hide this value wherever it appears from now on, unless it could as well be an ordinary word."""
    text = re.sub(r"^(Bearer|Basic|Token) ", "", str(value))  # A server quotes a key without its scheme.
    if _is_distinctive(text):
        _remembered.add(text)


def remembered() -> list[str]:
    """Return the values that this process hides, for another one to `remember`."""
    return sorted(_remembered)


def without_assigned_secrets(text: str) -> str:
    """Return a value without the secrets that it names itself: `X-Api-Key: abc`, `password=abc` or `--token abc`."""
    for pattern in (ASSIGNMENT, OPTION):
        for found in reversed([found for found in pattern.finditer(text) if is_secret_name(found[1])]):
            remember(found[2])
            text = text[: found.start(2)] + HIDDEN + text[found.end(2) :]
    return text


def redacted(text: str) -> str:
    """Return text without credentials in URLs, without keys of known formats, and without the values of secrets."""
    in_environment = (value for name, value in os.environ.items() if value in text and _is_secret_variable(name, value))
    for secret in sorted({*_remembered, *in_environment}, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = URL_PARAMETER.sub(lambda found: f"{found[1]}={HIDDEN}" if is_secret_name(found[1]) else found[0], text)
    return KNOWN_FORMATS.sub(HIDDEN, LOGIN_IN_URL.sub(HIDDEN, text))


def unresolved(value: Any, variables: list[str]) -> Any:
    """Return a value with `${oc.env:NAME}` in place of what it has taken from these environment variables."""
    names = {os.environ[name]: name for name in variables if os.environ.get(name)}
    if value is None or str(value) in names:
        return value if value is None else f"${{oc.env:{names[str(value)]}}}"
    if not isinstance(value, str) or not names:
        return value
    # A variable that `oc.decode` has read as a list or a mapping has several values in it.
    if len(value) > 3 and any(text.startswith(("[", "{")) and value in text for text in names):
        return HIDDEN
    pattern = "|".join(re.escape(text) for text in sorted(names, key=len, reverse=True) if len(text) > 3)
    return re.sub(pattern, lambda found: f"${{oc.env:{names[found[0]]}}}", value) if pattern else value


def resolved(value: Any) -> Any:
    """Undo `unresolved` with the variables that are set now."""
    if isinstance(value, list):
        return list(map(resolved, value))
    return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), value) if isinstance(value, str) else value


def _is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name) and _is_distinctive(value)


def _is_distinctive(value: str) -> bool:
    is_path = value.startswith(("/", "~", "./"))
    return not is_path and (
        len(value) >= 16 or (len(value) >= SHORTEST_SECRET and bool(re.search(r"\d", value)) and not value.isdigit())
    )
