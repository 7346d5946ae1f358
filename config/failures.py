"""Tell a loss, which the policy may have caused, from an outage, which says nothing about it."""

from collections.abc import Iterator
from typing import Literal

Kind = Literal["policy", "infrastructure"]
# Clients define their own errors, and importing each library to name them would be slow. These are
# the names that the standard library, requests, httpx, aiohttp, openai, anthropic and litellm give
# to a server that is not serving.
OUTAGE_CLASSES = {
    "ConnectionRefusedError",
    "gaierror",
    "NewConnectionError",
    "ConnectError",
    "ConnectTimeout",
    "ClientConnectorError",
    "RateLimitError",
    "AuthenticationError",
    "ServiceUnavailableError",
    "OverloadedError",
}
OUTAGE_STATUSES = frozenset({401, 429, 502, 503, 529})


class Failure(str):
    """The cause of a failure as text.

    Its `kind` is None for as long as nothing shows who has caused it.
    """

    kind: Kind | None

    def __new__(cls, cause: str, kind: Kind | None = None) -> "Failure":
        failure = super().__new__(cls, cause)
        failure.kind = kind
        return failure

    @property
    def last_line(self) -> str:
        return self.rstrip().rpartition("\n")[2][:500]


def stated_kind(error: BaseException) -> Kind | None:
    """Return the kind of failure that an error or one of its causes names.

    `tandem.PolicyError` names one.
    """
    kinds = (getattr(cause, "failure_kind", None) for cause in causes(error))
    return next((kind for kind in kinds if kind in ("policy", "infrastructure")), None)


def is_outage(error: BaseException) -> bool:
    """Return whether an error states an outage or, if it states no kind, looks like one."""
    if kind := stated_kind(error):
        return kind == "infrastructure"
    return any(map(_is_from_dead_server, causes(error)))


def http_statuses(error: BaseException) -> list[int]:
    """Return the statuses that an error or its response carries.

    Each client keeps them in another place.
    """
    holders = error, getattr(error, "response", None)
    values = (
        getattr(holder, name, None) for holder in holders for name in ("status_code", "status")
    )
    return [value for value in values if isinstance(value, int)]


def _is_from_dead_server(error: BaseException) -> bool:
    classes = {base.__name__ for base in type(error).__mro__}
    return bool(classes & OUTAGE_CLASSES or OUTAGE_STATUSES.intersection(http_statuses(error)))


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error and those that led to it, the outermost first."""
    waiting, seen = [error], set()
    while waiting:
        if id(current := waiting.pop(0)) not in seen:
            seen.add(id(current))
            yield current
            if isinstance(current, BaseExceptionGroup):
                waiting += current.exceptions
            if cause := current.__cause__ or current.__context__:
                waiting.append(cause)
