"""Translate verl's keys for the dtypes of its models and its engine into `trainer.precision`.

verl has one for each, and they can disagree. Here one that asks for fp16 or fp32 decides for all.
bf16 is verl's default, which a copy of its whole config has everywhere, so it decides nothing.
"""

from collections.abc import Iterator
from typing import Any

from config.compat.missing_features import FSDP
from config.key_patterns import expand
from config.schema import ROLLOUT

PRECISION = "trainer.precision"
DTYPE_KEYS = [f"{ROLLOUT}.dtype", *expand(f"{FSDP}.{{dtype,mixed_precision.param_dtype}}")]
PRECISIONS = {
    **dict.fromkeys(("float16", "fp16", "half", "16"), "fp16"),
    **dict.fromkeys(("float32", "fp32", "float", "32"), "fp32"),
    **dict.fromkeys(("bfloat16", "bf16", "auto", "None"), "auto"),
}


def translate_dtypes(
    dtypes: dict[str, Any], values: dict[str, Any], given: dict[str, str]
) -> Iterator[str]:
    """Convert the values of `DTYPE_KEYS` into `values`, and yield any problems."""
    for key, dtype in dtypes.items():
        wanted, chosen = PRECISIONS.get(str(dtype)), values[PRECISION]
        if not wanted:
            yield f"{given[key]} must be bfloat16, float16 or float32, not {dtype!r}."
        elif wanted != "auto" and chosen == "auto":
            values[PRECISION], given[PRECISION] = wanted, given[key]
        elif wanted not in ("auto", chosen):
            yield (
                f"{given[key]} asks for {wanted}, and {given[PRECISION]} for {chosen}. All models "
                "and the engine compute in one precision, so remove one of the keys."
            )
