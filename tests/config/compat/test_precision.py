"""verl's keys for dtypes choose the one precision of a run."""

import pytest

from config.errors import UserError
from config.schema import ACTOR, REF, ROLLOUT
from tests.support.launches import REQUIRED, job_of

PARAM_DTYPE = f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype"


@pytest.mark.parametrize(
    ("overrides", "precision"),
    [
        (f"{PARAM_DTYPE}=fp16 {ROLLOUT}.dtype=float16", "fp16"),
        (f"{ROLLOUT}.dtype=bfloat16 {ACTOR}.fsdp_config.dtype=float16", "fp16"),
        (f"{ROLLOUT}.dtype=float16 trainer.precision=fp16", "fp16"),
        ("--entry=sft engine.dtype=float16", "fp16"),
        (f"{PARAM_DTYPE}=fp32", "fp32"),
        (f"{ROLLOUT}.dtype=bfloat16 {REF}.fsdp_config.dtype=bfloat16", "auto"),
        (f"{ROLLOUT}.dtype=bfloat16 trainer.precision=fp32", "fp32"),
    ],
)
def test_a_dtype_other_than_verls_default_decides(overrides, precision):
    assert job_of(*overrides.split(), *REQUIRED).trainer.precision == precision


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (f"{ROLLOUT}.dtype=float16 trainer.precision=bf16", "and trainer.precision for bf16"),
        (f"{ROLLOUT}.dtype=float16 {PARAM_DTYPE}=fp32", "asks for fp32, and .*dtype for fp16"),
        (f"{ROLLOUT}.dtype=int8", "must be bfloat16, float16 or float32"),
    ],
)
def test_dtypes_that_disagree_are_refused(overrides, problem):
    with pytest.raises(UserError, match=problem):
        job_of(*overrides.split(), *REQUIRED)
