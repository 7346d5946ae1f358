"""Requests that name adapters, against stock transformers with peft."""

import functools
from dataclasses import replace

import pytest

from rollout.engines.settings import EngineSettings
from tests.support import adapter_contract
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import local_workers, open_workers


@pytest.fixture
def with_slots(monkeypatch):
    plain = EngineSettings.of
    monkeypatch.setattr(
        EngineSettings,
        "of",
        lambda *given: replace(plain(*given), adapters=adapter_contract.LIMITS),
    )


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return functools.cache(
        lambda family: adapter_contract.write_adapters(
            tmp_path_factory.mktemp("adapters"), tiny_model(family)
        )
    )


def test_the_built_in_engine_keeps_the_contract(with_slots, tiny_model, adapters):
    with local_workers(tiny_model("llama")) as workers:
        assert adapter_contract.check_adapters(workers.group.worker, adapters("llama"))


@needs_vllm
@pytest.mark.slow
@pytest.mark.parametrize(("family", "ranks"), [("llama", 1), ("llama", 2), ("qwen2", 2)])
def test_vllm_keeps_the_contract(with_slots, ray_cluster, tiny_model, adapters, family, ranks):
    check = functools.partial(adapter_contract.check_adapters, root=adapters(family))
    lacking = functools.partial(
        adapter_contract.check_a_folder_that_one_rank_lacks, root=adapters(family)
    )
    with open_workers(ranks) as load:
        workers = load(
            tiny_model(family),
            f"{ROLLOUT}.name=vllm",
            f"{ROLLOUT}.tensor_model_parallel_size={ranks}",
        )
        assert workers.group.run(check) == [True] * ranks
        if ranks > 1:
            assert all("there is no" in error for error in workers.group.run(lacking))
