"""Get the kept set of each token out of vLLM's sampler.

vLLM's own `return_sampling_mask` needs a top-k in every request, forbids greedy ones and is missing
on a CPU. Here a bitmap is appended to each row of the ids that go with the log-probs. vLLM copies
those from the device without waiting, and hands each request its row without reading it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array
from rollout.engines.bitmaps import kept_bitmaps


def returning_kept_sets(runner: Any) -> AbstractContextManager[object]:
    """Make the steps within this context return bitmaps."""
    if runner.vllm_config.use_v2_model_runner:
        from vllm.v1.worker.gpu.sample import sampler

        return _appending_bitmaps(sampler, "compute_topk_scores")
    return _appending_bitmaps(runner.sampler, "gather_logprobs")


def bitmaps_in(log_probs: Any) -> Array:
    """Return the bitmaps in a request's `LogprobsLists`: a row of 32-bit words for each token."""
    appended = log_probs.logprob_token_ids[:, log_probs.logprobs.shape[1] :]
    if not appended.size:
        raise RuntimeError(
            "vLLM did not return the tokens that it sampled from, which the update needs. "
            "Try without actor_rollout_ref.rollout.engine_kwargs.vllm."
        )
    return appended.view(np.int32)


def _appending_bitmaps(owner: Any, name: str) -> AbstractContextManager[object]:
    """Wrap the function that picks log-probs from the masked logits, its first argument."""
    gather: Callable[..., Any] = getattr(owner, name)

    def gather_with_bitmaps(logits: Tensor, *args: Any, **options: Any) -> Any:
        gathered = gather(logits, *args, **options)
        ids = gathered.logprob_token_ids
        bitmaps = kept_bitmaps(logits).view(ids.dtype)
        return gathered._replace(logprob_token_ids=torch.cat([ids, bitmaps], dim=1))

    return patch.object(owner, name, gather_with_bitmaps)
