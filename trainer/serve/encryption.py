"""Encrypt an export with age, as the cookbook's download asks."""

from pathlib import Path
from typing import Any

import pyrage

from config.errors import UserError

MOST_RECIPIENTS = 32


def recipients_of(keys: list[str]) -> list[Any]:
    """Return the recipients for public keys. A plugin's key is refused, as it names a program."""
    if len(keys) > MOST_RECIPIENTS:
        raise UserError(f"age_encryption_recipients takes up to {MOST_RECIPIENTS} keys.")
    try:
        kinds = [pyrage.x25519 if key.startswith("age1") else pyrage.ssh for key in keys]
        return [kind.Recipient.from_str(key) for kind, key in zip(kinds, keys, strict=True)]
    except pyrage.RecipientError:
        raise UserError(
            "age_encryption_recipients takes only X25519 (age1...) and SSH public keys."
        ) from None


def encrypt(folder: Path, recipients: list[Any]) -> None:
    """Replace each file with an encrypted one."""
    for file in list(folder.iterdir()):
        pyrage.encrypt_file(str(file), f"{file}.age", recipients)
        file.unlink()
