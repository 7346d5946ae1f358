import pytest
import torch

from config.schema import ModelConfig
from rollout.builtin_engine import BuiltinEngine
from rollout.engine import Request, Sampling
from rollout.sampler import draw_tokens
from rollout.skeleton import build_skeleton, read_architecture, stored_tensors
from tests.support.engine_contract import complete
from tests.support.models import FAMILIES, stock_model


@pytest.mark.parametrize("family", FAMILIES)
def test_uneven_waves_give_the_log_probs_of_stock_transformers(tiny_model, family):
    model = stock_model(tiny_model(family))
    skeleton = build_skeleton(read_architecture(tiny_model(family), ModelConfig()), torch.float32)
    engine = BuiltinEngine(skeleton, torch.device("cpu"), max_rows=5)
    engine.load(stored_tensors(model).items(), 0)
    sampling = Sampling(10, stop_ids=tuple(range(60)))
    requests = [Request(n, tuple(range(70, 71 + n // 2 * 3)), sampling, n) for n in range(9)]
    ended = complete(engine, *requests)
    assert len({len(done.token_ids) for done in ended}) > 2
    for request, done in zip(requests, ended, strict=True):
        logits = model(torch.tensor([[*request.prompt_ids, *done.token_ids]])).logits[
            0, len(request.prompt_ids) - 1 : -1
        ]
        expected = logits.log_softmax(-1)[range(len(logits)), done.token_ids]
        assert done.log_probs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("cuts", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(cuts, expected):
    logits = torch.tensor([0.1, 0.5, 0.15, 0.25]).log().expand(1000, 4)
    tokens, _ = draw_tokens(logits, Sampling(1, **cuts), torch.arange(1000) / 1000)
    assert (tokens.bincount(minlength=4) / 1000).tolist() == pytest.approx(expected, abs=0.002)
