"""The sampler of vLLM's model runner for GPUs returns kept sets. Its kernels cannot run here."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from rollout.kept_sets import encode_sets
from tests.support.kept_sets import as_mask
from tests.support.launches import needs_vllm

pytestmark = needs_vllm


def test_the_sets_are_those_of_the_logits_that_the_sampler_has_processed(monkeypatch):
    from vllm.v1.outputs import LogprobsTensors
    from vllm.v1.worker.gpu.sample import sampler as module

    from rollout.engines.vllm.kept_sets import bitmaps_in, returning_kept_sets

    def scores(logits, count, sampled, *_, **__):
        ids = torch.cat([sampled[:, None], logits.topk(count).indices], dim=1)
        return LogprobsTensors(ids, logits.log_softmax(-1).gather(-1, ids), sampled)

    monkeypatch.setattr(module, "compute_topk_scores", scores)
    monkeypatch.setattr(module, "get_num_sampled_and_rejected", lambda *_: (None, None))
    logits = torch.randn(3, 321, generator=torch.Generator().manual_seed(0))
    kept = logits > torch.tensor([[2.0], [0.0], [-9.0]])
    sampler = mock.MagicMock(
        logprobs_mode="processed_logprobs", compute_nans=False, return_sampling_mask=False
    )
    sampler.get_logprobs_dims.return_value = 2, 0
    sampler.sample.return_value = logits.argmax(-1), logits.masked_fill(~kept, -torch.inf)

    def sample():
        output = module.Sampler.__call__(sampler, logits, mock.MagicMock())
        return output.logprobs_tensors.to_cpu_nonblocking().tolists()

    with returning_kept_sets(
        SimpleNamespace(vllm_config=SimpleNamespace(use_v2_model_runner=True))
    ):
        returned = sample()
    sets = [encode_sets(bitmaps_in(returned.slice_request(row, 1)))[0] for row in range(3)]
    assert torch.equal(as_mask(sets, 321), kept)
    with pytest.raises(RuntimeError, match="did not return the tokens"):
        bitmaps_in(sample())
