"""Keep the reference's log-probs in the run folder. Without the file they are computed again."""

from pathlib import Path

import numpy as np

from config.log import log
from trainer.storage.archives import warning_if_damaged
from trainer.storage.atomic import replacing

REFERENCE = "reference_log_probs.npz"
KEY_BYTES = 16


def write_reference(log_probs: dict[bytes, float], folder: Path) -> None:
    keys = np.frombuffer(b"".join(log_probs), np.uint8).reshape(-1, KEY_BYTES)
    try:
        with replacing(folder / REFERENCE) as partial, partial.open("wb") as file:
            np.savez(file, keys=keys, log_probs=np.fromiter(log_probs.values(), float))
    except OSError as error:
        log.warning("warning: %s could not be written: %s", folder / REFERENCE, error)


def read_reference(folder: Path) -> dict[bytes, float]:
    if (file := folder / REFERENCE).exists():
        with warning_if_damaged(file, "they are computed again"), np.load(file) as archive:
            keys = map(bytes, archive["keys"])
            return dict(zip(keys, archive["log_probs"].tolist(), strict=True))
    return {}
