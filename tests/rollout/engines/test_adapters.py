"""Requests that name adapters, against stock transformers with peft."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest
import transformers as tf

from rollout.batch import Prompt
from rollout.engines.base import Request, Sampling
from rollout.episodes import ENGINE_ERROR, Episode
from tests.support import adapter_contract
from tests.support.launches import ROLLOUT, needs_vllm
from tests.support.workers import config_for, local_workers, open_workers
from trainer.cluster.engine_choice import vllm_problems


@pytest.fixture
def with_slots():
    with adapter_contract.having_slots():
        yield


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


def test_busy_adapters_do_not_keep_a_waiting_one_from_a_slot(with_slots, tiny_model, adapters):
    *busy, late = (str(adapters("llama") / name) for name in adapter_contract.ADAPTERS)
    with local_workers(tiny_model("llama")) as workers:
        workers.group.sync_weights()
        engine, ids, ended = workers.group.worker.generation.engine, itertools.count(1), []
        for step in range(12):
            for adapter in busy:
                engine.add(Request(next(ids), (5, 6), Sampling(4, adapter=adapter), 0))
            if step == 2:
                engine.add(Request(0, (5, 6), Sampling(2, adapter=late), 0))
            ended += [completion.id for completion in engine.step()]
            assert len(engine._engine._adapters._updates) <= adapter_contract.LIMITS.most_at_once
        assert 0 in ended


def test_an_episode_has_its_own_sampling_seed_and_stop_texts(with_slots, tiny_model, adapters):
    sampling = Sampling(24, adapter=str(adapters("llama") / "all"))
    missing = replace(sampling, adapter=str(adapters("llama") / "gone"))

    def episode(group_id, **changes):
        plain = Episode(Prompt(group_id, np.arange(20, 30)), 0, sampling=sampling, seed=7)
        return replace(plain, **changes)

    with local_workers(tiny_model("llama")) as workers:
        alone = workers.generator.sample([episode(0)], Sampling(1), "one stream")
        text, tokens = alone.texts[0], alone.token_ids.tolist()
        letter = next(character for character in text if character.isascii())
        episodes = [
            episode(1),
            episode(2, seed=8),
            episode(3, stop=(letter,)),
            episode(4, sampling=missing),
            *(episode(4 + length, sampling=Sampling(length)) for length in range(1, 5)),
        ]
        batch = workers.generator.sample(episodes, Sampling(1), "another")
    same, other, stopped, failed, *rest = (row.tolist() for row in batch.split(batch.token_ids))
    assert same == tokens != other
    assert stopped == tokens[: len(stopped)]
    assert batch.texts[2] == text[: text.index(letter) + 1]
    assert (failed, list(map(len, rest))) == ([], [1, 2, 3, 4])
    assert [error is not None for error in batch.extras[ENGINE_ERROR]] == [
        row == 3 for row in range(8)
    ]


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [(tf.DeepseekV3Config, "latent attention"), (tf.GPT2Config, "has no LoRA")],
)
def test_the_doctor_refuses_adapters_that_vllm_cannot_run(tiny_model, architecture, cause):
    config = config_for(tiny_model("llama"), "trainer.precision=bf16")
    assert not list(vllm_problems(config, architecture(), runs_here=True))
    session = config.with_values({"session.max_rank": 8})
    [problem] = vllm_problems(session, architecture(), runs_here=True)
    assert cause in problem
