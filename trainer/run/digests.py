"""Digest what a config only points to, so that a resume can tell whether it has changed."""

import hashlib
from collections.abc import Container
from pathlib import Path

from config.key_kinds import CODE_KEYS, FOLDER_KEYS
from config.schema import ROLLOUT, Config
from config.schema.environments import key_in
from config.secrets import HIDDEN, PLACEHOLDER, is_secret_name, unresolved
from config.show import all_settings, flattened, without_secrets
from tandem_internal.paths import DIGEST_MARK
from trainer.data.harbor_tasks import folder_digest
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.run.user_files import modules_in, scripts_in

TRAINING_DATA = "the training data"
OF_FUNCTIONS = "Python functions with the "
"""It begins the digest of functions that were given to the package `tandem`."""


def input_digests(config: Config, training: MixedRows, validation: MixedRows) -> dict[str, str]:
    """Return what a checkpoint records of the data, the user's code and the hidden values."""
    digests: dict[str, str] = {}
    for name, own in config.by_environment.items():
        splits = training.by_environment[name], validation.by_environment[name]
        digests |= {key_in(name, key): one for key, one in _own_digests(own, *splits).items()}
    return digests | hidden_digests(config)


def _own_digests(config: Config, training: PromptSet, validation: PromptSet) -> dict[str, str]:
    digests = {"the validation data": _data_digest(validation)}
    if config.trains:
        digests[TRAINING_DATA] = _data_digest(training)
    for key in (*CODE_KEYS, "trainer.plugins"):
        names = config.value(key) if isinstance(config.value(key), list) else [config.value(key)]
        names = [name.rpartition(":")[0] for name in names] if key == "reward.functions" else names
        if files := [file for name in names if (file := Path(name or "").expanduser()).is_file()]:
            digests[f"the file of {key}"] = _code_digest(files)
    for key in filter(config.value, FOLDER_KEYS):
        digests[f"the folder of {key}"] = folder_digest(Path(config.value(key)).expanduser())
    if scripts := scripts_in(config.rollout.agent.command or ""):
        digests[f"the script of {ROLLOUT}.agent.command"] = _digest(
            b"".join(file.read_bytes() for file in scripts)
        )
    if local := config.rollout.agent.verifiers.local_path:
        files = [local] if local.is_file() else modules_in(local)
        digests["the code of the verifiers environment"] = _code_digest(files)
    # The key's value is not compared, since its paths may move.
    if functions := config.reward.functions:
        digests["the names in reward.functions"] = ", ".join(
            entry.rpartition(":")[2] for entry in functions
        )
    return digests


def hidden_digests(config: Config, also: Container[str] = ()) -> dict[str, str]:
    """Return a digest of each value that is not stored.

    It is slow and short, so that it gives no value away.
    """
    digests, values = {}, dict(flattened(all_settings(config)))
    for key, shown in flattened(without_secrets(config)):
        is_hidden = HIDDEN in str(shown)
        if is_hidden or key in also or PLACEHOLDER.search(str(shown)):
            # A credential in the environment may be renewed without changing the run.
            text = unresolved(
                str(values[key]),
                [name for name in config.variables if is_hidden or is_secret_name(name)],
            )
            digests[key] = hashlib.scrypt(
                text.encode(errors="replace"), salt=key.encode(), n=2**14, r=8, p=1, dklen=2
            ).hex()
    return digests


def _digest(content: bytes) -> str:
    return f"digest {hashlib.blake2b(content, digest_size=6).hexdigest()}"


def _code_digest(files: list[Path]) -> str:
    """Return a digest of the files, or of the functions that `tandem` has pickled in them."""
    content = b"".join(map(_code_in, files))
    kind = OF_FUNCTIONS if content.startswith(DIGEST_MARK.encode()) else ""
    return kind + _digest(content)


def _code_in(file: Path) -> bytes:
    content = file.read_bytes()
    return content.partition(b"\n")[0] if content.startswith(DIGEST_MARK.encode()) else content


def _data_digest(rows: PromptSet) -> str:
    return f"{len(rows):,} rows, {_digest(rows.identities().tobytes())}"
