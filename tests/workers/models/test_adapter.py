import torch

from workers.models.adapter import round_without_bias


def test_an_update_far_below_bf16s_step_survives_the_merge():
    base = torch.randn(1000, 1000, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = base.float() * (1 + 1e-4)
    assert exact.bfloat16().equal(base)
    merged = round_without_bias(exact, torch.bfloat16, "layer")
    assert 0.95e-4 < (merged.double() / base.double() - 1).mean() < 1.05e-4
    assert merged.equal(round_without_bias(exact, torch.bfloat16, "layer")), "every rank must round alike"
    assert round_without_bias(base.float(), torch.bfloat16, "layer").equal(base)
