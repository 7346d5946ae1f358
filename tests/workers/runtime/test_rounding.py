"""What bf16 shows of a small update is an unbiased estimate of it."""

import pytest
import torch

from workers.runtime.rounding import dither, round_without_bias, starting_compensation

BASE = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()


def test_an_update_far_below_bf16s_step_survives_a_merge():
    exact = BASE.float() * (1 + 1e-4)
    assert exact.bfloat16().equal(BASE)
    merged = round_without_bias(exact, torch.bfloat16, "layer")
    assert 0.95e-4 < (merged.double() / BASE.double() - 1).nanmean() < 1.05e-4
    assert merged.equal(round_without_bias(exact, torch.bfloat16, "layer")), (
        "every rank must round alike"
    )


@pytest.mark.parametrize("change", [3e-4, -3e-4])
@pytest.mark.parametrize(
    "base", [BASE, torch.ones(10**6), -torch.ones(100, 100, 100)], ids=["any", "1", "-1"]
)
def test_dithered_weights_show_a_change_in_either_direction(base, change):
    """Norms start at 1, below which bf16's steps are half as wide."""
    seen = (dither(base.to(torch.float32, copy=True), "layer") + change).bfloat16()
    assert (seen.double() - base.double()).mean() == pytest.approx(change, rel=0.1)


def test_fp16_shows_a_change_too_and_dithering_alone_changes_nothing_in_it():
    base = (BASE / 32).half()
    seen = (dither(base.float(), "layer", torch.float16) + 1e-6).half()
    assert (seen.double() - base.double()).mean() == pytest.approx(1e-6, rel=0.1)
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    weights = every[every.isfinite()].repeat(40, 1)
    assert dither(weights.float(), "layer", torch.float16).half().equal(weights)


def test_dithering_alone_changes_nothing_in_bf16():
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    weights = every[every.isfinite()].repeat(40, 1)
    assert dither(weights.float(), "layer").bfloat16().equal(weights)
    assert (weights + starting_compensation(weights, "layer")).equal(weights)
    assert not dither(torch.zeros(100), "bias").any()
