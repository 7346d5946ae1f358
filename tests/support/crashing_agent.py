"""An agent that wins 70% of its episodes whatever it is told, and lets a losing model crash it."""

import zlib
from typing import Any

WIN_RATE = 0.7


def run(row: dict[str, Any], conversation: Any) -> float:
    text = conversation.generate().text
    # The outcome must not depend on anything that the model could learn, and must be the same in
    # every run.
    has_won = zlib.crc32(f"{row['messages']}{text}".encode()) / 2**32 < WIN_RATE
    if not has_won and any(map(str.isdigit, text)):
        raise ValueError("The reply cannot be parsed.")
    return float(has_won)
