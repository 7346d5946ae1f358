"""Hash a request's blocks for vLLM's prefix cache, straight from the bytes of their tokens.

vLLM pickles each block first, which is most of the time that adding a long prompt takes.
"""

import hashlib
from array import array
from collections.abc import Callable
from typing import Any

Hasher = Callable[[Any], list[bytes]]
"""It returns the hashes of those full blocks of one of vLLM's requests that have none yet."""


def quick_hasher(for_images: Hasher, block_tokens: int) -> Hasher:
    """Return a hasher that is quicker on text.

    Each hash covers the salt and all tokens up to its block's end.
    """

    def new_hashes(request: Any) -> list[bytes]:
        start = len(request.block_hashes) * block_tokens
        if start + block_tokens > request.num_tokens:
            return []
        if request.mm_features:
            return for_images(request)
        tokens = array("i", request.all_token_ids[start:])
        data, size = tokens.tobytes(), block_tokens * tokens.itemsize
        last = (
            request.block_hashes[-1]
            if start
            else hashlib.sha256(request.cache_salt.encode()).digest()
        )
        return [
            last := hashlib.sha256(last + data[end - size : end]).digest()
            for end in range(size, len(data) + 1, size)
        ]

    return new_hashes
