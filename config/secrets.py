"""Recognise credentials, and keep them out of all that Tandem stores or shows."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
SECRET_WORD = re.compile(
    r"(api|access|auth|secret|private|license)?keys?|\w*token|\w*secrets?|\w*passw(or)?ds?|pass|passphrase|pwd|pat"
    r"|credentials?|creds|auth|authori[sz]ation|bearer|cookies?|jwt|signature|sig|dsn|webhook"
)
LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)")
URL_PARAMETER = re.compile(r"(?<=[?&#;])([\w.-]+)=([^&#\s\"']+)")
KNOWN_FORMATS = re.compile(
    r"\b(sk-|hf_|gh[pousr]_|xox[abp]-|AIza|AKIA|eyJ)(?=[\w-]*[A-Z\d])[\w.-]{16,}|(?<=Bearer )\S{8,}"
)
PLACEHOLDER = re.compile(r"\$\{oc\.env:(\w+)\}")
_remembered: set[str] = set()


def is_secret_name(name: str) -> bool:
    """Return whether a name such as `api_keys.judge`, `accessToken` or `X-Auth` suggests a credential."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", name)
    return any(SECRET_WORD.fullmatch(word.lower()) for word in words)


def remember(value: Any) -> None:
    """Hide this value wherever it appears from now on, unless it could as well be an ordinary word."""
    if _is_distinctive(str(value)):
        _remembered.add(str(value))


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
    return PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), value) if isinstance(value, str) else value


def _is_secret_variable(name: str, value: str) -> bool:
    return is_secret_name(name) and _is_distinctive(value)


def _is_distinctive(value: str) -> bool:
    is_path = value.startswith(("/", "~", "./"))
    return not is_path and (
        len(value) >= 16 or (len(value) >= 6 and bool(re.search(r"\d", value)) and not value.isdigit())
    )
