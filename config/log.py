"""The one logger through which every package tells the user something."""

import logging

log = logging.getLogger("tandem")
_warned: set[tuple[str, str]] = set()


def warn_once(subject: str, message: str, *values: object) -> None:
    """Log a warning, unless this run has logged it about the same subject, with any values."""
    if (subject, message) not in _warned:
        _warned.add((subject, message))
        log.warning(message, *values)


def forget_warnings() -> None:
    """Let each warning be given again. The runs of a sweep share a process."""
    _warned.clear()
