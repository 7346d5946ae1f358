"""The rules for the settings that say where a model is served."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from config.schema import ServedConfig
from config.secrets import is_secret_name


def server_problems(section: str, served: ServedConfig) -> Iterator[str]:
    """Yield what is wrong with a section's server. No value is shown, since it may be a secret."""
    if served.url is None:
        for name in ("served_model_name", "api_key_env"):
            if getattr(served, name):
                yield f"{section}.{name} is meant for a server. Set {section}.url, or remove it."
        return
    if not _is_plain_address(served.url):
        yield (
            f"{section}.url must be an address such as http://host:8000, without a login or a "
            f"query. For an API key, name its environment variable in {section}.api_key_env."
        )
    # Only a variable with such a name is kept from agents, tools and Ray's logs.
    variable = served.api_key_env
    if variable and not (re.fullmatch(r"[A-Z_][A-Z\d_]*", variable) and is_secret_name(variable)):
        yield (
            f"{section}.api_key_env must name an environment variable, in capitals and with a word "
            "such as KEY or TOKEN. Export the key as VLLM_API_KEY, for example, and give that name."
        )


def _is_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host and not re.search(r"[@?#\s]", url)
