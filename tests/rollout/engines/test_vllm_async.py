"""A tensor-parallel vLLM that schedules asynchronously, as on a GPU.

A step is then still in flight between two calls.
"""

import pytest

from rollout.engines.base import Request, Sampling
from tests.support.engine_contract import LONG_PROMPT as PROMPT
from tests.support.engine_contract import check_contract, complete
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.vllm_as_on_gpu import core_of, record_tokens_as_experts, schedule_asynchronously
from tests.support.workers import open_workers

pytestmark = [needs_vllm, pytest.mark.slow]


@pytest.fixture(scope="module")
def load(ray_cluster, tiny_model):
    with open_workers(2) as load:
        load(tiny_model()).group.run(schedule_asynchronously)
        yield lambda *overrides: load(
            tiny_model(),
            f"{ROLLOUT}.name=vllm",
            f"{ROLLOUT}.tensor_model_parallel_size=2",
            *overrides,
        )


def reload(worker, version):
    engine = worker.generation.engine
    engine.load(worker.training.models["actor"].full_weights(engine.uses_checkpoint_names), version)


def test_engine_contract(load):
    group = load().group
    assert group.run(lambda worker: core_of(worker.generation.engine).batch_queue_size) == [2, 2]
    assert group.run(check_contract) == [True, True]


def test_chosen_experts_are_returned_across_resets_of_the_cache_and_new_weights(load):
    def after(worker, between):
        engine = worker.generation.engine
        [first] = complete(engine, Request(0, PROMPT, Sampling(8), 0))
        # vLLM cannot foresee a stop token, so it has already started the step after it.
        complete(engine, Request(1, PROMPT, Sampling(8, (first.token_ids[3],)), 0))
        if between == "sleep":
            engine.sleep()
            engine.wake("weights")
            engine.wake("kv_cache")
        engine.clear_prefix_cache() if between == "clear_prefix_cache" else reload(worker, 1)
        return complete(engine, Request(2, PROMPT, Sampling(8), 0))[0]

    def through_a_load(worker):
        engine = worker.generation.engine
        engine.add(Request(3, PROMPT, Sampling(30), 0))
        for _ in range(3):
            engine.step()
        reload(worker, 2)
        engine.add(Request(4, PROMPT, Sampling(30), 0))
        return [done for _ in range(40) for done in engine.step()]

    def run(worker):
        worker.sync_weights()
        record_tokens_as_experts(worker.generation.engine)
        resets = ("load", "sleep", "clear_prefix_cache")
        return [after(worker, between) for between in resets] + through_a_load(worker)

    completions, _ = load().group.run(run)
    assert len(completions) == 5
    for done in completions:
        assert done.routed_experts.ravel().tolist() == [*PROMPT, *done.token_ids[:-1]]


def test_the_ranks_free_their_blocks_in_the_same_order(load):
    """The order decides which prefixes are evicted, and so what each rank computes later."""

    def run(worker):
        worker.sync_weights()
        engine = worker.generation.engine
        for number in range(12):
            engine.add(Request(number, (number, *PROMPT), Sampling(20), number))
        for _ in range(4):
            engine.step()
        assert len(engine.running(range(12))) == 12
        engine.abort(range(12))
        free = core_of(engine).scheduler.kv_cache_manager.block_pool.free_block_queue
        return [block.block_id for block in free.get_all_free_blocks()]

    first, second = load().group.run(run)
    assert first == second
