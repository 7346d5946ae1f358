"""Report what a step's kept sets cost, and how many tokens they leave without a gradient."""

from config.log import warn_once
from config.schema import ROLLOUT
from rollout.batch import Batch
from trainer.monitoring.metrics import Metrics

GIB = 2**30
WARNING_BYTES = 2 * GIB


def kept_set_metrics(batch: Batch) -> Metrics:
    """Return the `kept_sets` metrics, and warn once if the sets take much host memory."""
    if batch.kept_sets is None:
        return {}
    rows = zip(batch.kept_sets, batch.split(batch.mask), strict=True)
    restricted = [(sets, mask) for sets, mask in rows if sets]
    size = sum(sets.nbytes for sets, _ in restricted)
    forced = sum(int((sets.stored_words[mask] == 1).sum()) for sets, mask in restricted)
    if size > WARNING_BYTES:
        warn_once(
            "kept sets",
            "warning: Recording which tokens could be sampled takes %.1f GiB of host memory in "
            "this step, and more in copies. %s.top_k=512 would limit that to 2 KiB a token.",
            size / GIB,
            ROLLOUT,
        )
    return {
        "kept_sets/bytes_per_token": size / max(1, len(batch.mask)),
        "kept_sets/forced_ratio": forced / max(1, int(batch.mask.sum())),
    }
