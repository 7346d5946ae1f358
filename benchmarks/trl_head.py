"""Let TRL's LM head skip on a CPU what it skips on a GPU, so as not to flatter Tandem."""

from contextlib import AbstractContextManager
from unittest.mock import patch

from trl.trainer import utils


def scoring_only_trained_tokens() -> AbstractContextManager[object]:
    """Without Triton, TRL also scores prompts and padding."""
    # In `utils`, this only selects the positions to score. TRL's kernels have their own reference
    # to it.
    return patch.object(utils, "_use_triton", lambda _: True)
