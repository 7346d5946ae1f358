"""Keep an agent's requests to the endpoint away from a cluster's proxy."""

import os
from urllib.parse import urlsplit


def bypassing_proxy(url: str) -> dict[str, str]:
    """Return the variables with which clients reach `url` and this machine directly.

    A proxy could not reach the endpoint, and would see the key.
    """
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    hosts = dict.fromkeys([bypassed, urlsplit(url).hostname, "127.0.0.1", "localhost"])
    no_proxy = "*" if bypassed == "*" else ",".join(filter(None, hosts))
    return {"no_proxy": no_proxy, "NO_PROXY": no_proxy}
