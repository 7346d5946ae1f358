"""The quick hashes of the prefix cache tell blocks apart exactly as vLLM's own do."""

from rollout.engines.vllm.block_hashes import quick_hasher
from tests.support.launches import needs_vllm


@needs_vllm
def test_the_same_blocks_are_shared_as_with_vllms_hashes():
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    base = list(range(70000, 70014))
    cases = [
        (base, [], "1"),
        (base, [], "2"),
        (base[:3], base[3:], "1"),
        ([*base[:7], 0, *base[8:]], [], "1"),
    ]
    cases += [([0, *base[1:]], [], "1"), (base[4:], [], "1"), (base[:8], [], "1")]

    def first_equal_block(hasher):
        hashes = []
        for prompt, response, salt in cases:
            request = Request(
                "", prompt, SamplingParams(), None, cache_salt=salt, block_hasher=hasher
            )
            for token in response:
                request.append_output_token_ids(token)
            hashes += request.block_hashes
        return [hashes.index(value) for value in hashes]

    init_none_hash(sha256)
    own = get_request_block_hasher(4, sha256)
    assert first_equal_block(quick_hasher(None, 4)) == first_equal_block(own)
