"""Download a model's files from the Hugging Face Hub, or from a mirror of it.

Some mirrors serve files but cannot list them, so every file is asked for by name, as
`from_pretrained` does.
"""

import functools
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tandem_internal.machine import is_reachable

# Beside config.json, transformers reads a language model's settings, tokenizer and processor from
# these files.
DESCRIPTION_FILES = (
    *("generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "merges.txt", "vocab.txt", "tekken.json", "tiktoken.model"),
    *(
        "tokenizer.model",
        "spiece.model",
        "spm.model",
        "sentencepiece.model",
        "sentencepiece.bpe.model",
    ),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
PARALLEL_DOWNLOADS = 8
# A mirror that is a bucket answers 403 for a file that it lacks.
ABSENT_STATUSES = (403, 404)
# The class of another repository is written "owner/name--module.Class", and transformers downloads
# its code itself.
OWN_CLASS = re.compile(r'"(\w+)\.\w+"')
RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)
QUOTED_FILE = re.compile(r"""["'](\w[\w.-]*\.(?:json|txt|model|jinja|tiktoken))["']""")


def require_hub() -> None:
    """Raise within seconds if the hub is out of reach. Its own client would retry for minutes."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise ConnectionError("HF_HUB_OFFLINE is set")
    timeout_s = constants.HF_HUB_ETAG_TIMEOUT
    if not is_reachable(constants.ENDPOINT, timeout_s):
        raise ConnectionError(
            f"it cannot be reached within the {timeout_s} s of HF_HUB_ETAG_TIMEOUT"
        )


def cached_folder(repository: str, name: str) -> Path | None:
    """Return the folder of the cache that holds this file of a repository, without a request."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    try:
        file = try_to_load_from_cache(repository, name)
    except HFValidationError:
        return None
    return Path(file).parent if isinstance(file, str) else None


def download(repository: str, name: str) -> Path | None:
    """Return the cached copy of a file, or None if the repository lacks it. An outage raises."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

    try:
        return Path(hf_hub_download(repository, name))
    except EntryNotFoundError as error:
        # Without the hub's own error headers, the client reports a missing file as it reports an
        # outage.
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if isinstance(answer, HfHubHTTPError) and answer.response.status_code in ABSENT_STATUSES:
            return None
        raise


@functools.cache  # A launch reads the config many times before it needs the weights.
def download_description(repository: str) -> Path | None:
    """Download a model's config, tokenizer and remote code.

    Return their folder, or None without a config.json.
    """
    require_hub()
    if not (config := download(repository, "config.json")):
        return None
    asked, wanted = {config.name}, set(DESCRIPTION_FILES)
    # Remote code may import further files, which are known only once it is here.
    while wanted:
        _download_into(config.parent, repository, wanted)
        asked |= wanted
        wanted = set(_files_of_remote_code(config.parent)) - asked
    return config.parent


def download_weights(repository: str, folder: Path, formats: Iterable[str]) -> None:
    """Download the first of these files that the repository has, whole or in shards.

    They go into `folder`, beside the model's description.
    """
    require_hub()
    for name in formats:
        if _download_into(folder, repository, [name]):
            return
        if index := _download_into(folder, repository, [f"{name}.index.json"]):
            _download_into(folder, repository, shard_names(index[0]))
            return


def shard_names(index: Path) -> list[str]:
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))


def _download_into(folder: Path, repository: str, names: Iterable[str]) -> list[Path]:
    """Download those of the files that exist. They must be of the commit whose folder this is."""
    with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as threads:
        files = list(filter(None, threads.map(functools.partial(download, repository), names)))
    if not all(file.is_relative_to(folder) for file in files):
        download_description.cache_clear()
        raise ConnectionError("it changed during the download, so run the command again")
    return files


def _files_of_remote_code(folder: Path) -> Iterator[str]:
    """Yield the modules that the configs name, and the files that those import or mention.

    Nothing is run.
    """
    for settings in folder.glob("*config.json"):
        classes = json.dumps(json.loads(settings.read_bytes()).get("auto_map"))
        yield from (f"{name}.py" for name in OWN_CLASS.findall(classes))
    for module in folder.glob("*.py"):
        code = module.read_text(encoding="utf-8")
        yield from (f"{name}.py" for name in RELATIVE_IMPORT.findall(code))
        yield from QUOTED_FILE.findall(code)
