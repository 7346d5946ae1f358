"""Let vLLM's scheduler ask Tandem's guides which tokens a constrained request may sample.

vLLM then applies the bitmaps on its device, and waits for a token before it masks the next. Its own
grammars need its tokenizer, and could not go on in the middle of a reply after a pause.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollout.batch import Array
from rollout.engines.grammars import Guide


def attach_guide(scheduler: Any, name: str, guide: Guide) -> None:
    """Constrain a request that the scheduler has just been given."""
    scheduler.structured_output_manager = _GuideManager
    scheduler.requests[name].structured_output_request = guide


class _GuideManager:
    """What the scheduler calls of a `StructuredOutputManager`, without speculative decoding."""

    @staticmethod
    def grammar_bitmask(requests: Mapping[str, Any], names: Sequence[str], _drafts: Any) -> Array:
        return np.stack([requests[name].structured_output_request.next_bitmap() for name in names])

    @staticmethod
    def accept_tokens(request: Any, token_ids: Sequence[int]) -> bool:
        if guide := request.structured_output_request:
            guide.accept(token_ids)
        return True  # A guide keeps its error, and the engine ends the request with it.
