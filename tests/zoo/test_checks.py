import re
import sys

import pytest
import torch
import transformers as tf

from rollout.models.meta_model import build_meta_model
from tests.support.launches import MODEL, ROLLOUT, config_with
from tests.support.workers import config_for
from trainer.algorithms.registry import roles_of
from trainer.checks.models import model_problems, override_findings
from trainer.cluster.engine_choice import vllm_problems
from trainer.memory.estimate import Hardware
from trainer.memory.plan import Planner
from trainer.memory.shape import Shape


def test_the_advice_for_a_short_context_works_on_a_multimodal_model(zoo):
    def problems(*overrides):
        config = config_for(zoo("qwen3_5"), "data.max_response_length=5000", *overrides)
        roles = roles_of(config)
        return list(model_problems(config, roles, roles["actor"].tokenizer()))

    [problem] = problems()
    key = re.search(r"\S+max_position_embeddings", problem)[0]
    assert not problems(f"+{key}=8192")


def test_an_override_that_misses_the_language_model_is_noticed(zoo):
    def warnings(family, key):
        config = config_for(zoo(family), f"+{MODEL}.override_config.{key}=8192")
        return [finding.text for finding in override_findings(roles_of(config)["actor"])]

    assert (
        "override_config.text_config.max_position_embeddings"
        in warnings("qwen3_5", "max_position_embeddings")[0]
    )
    assert (
        warnings("qwen3_5", "text_config.max_position_embeddings")
        == warnings("qwen3", "max_position_embeddings")
        == []
    )


@pytest.mark.parametrize(
    ("family", "precision", "has_images", "causes"),
    [
        ("qwen3_5", "fp32", False, ["imports torchvision", "only in bf16"]),
        ("gpt_oss", "fp32", False, ["only in bf16"]),
        ("gemma3", "fp32", False, []),
        ("gemma3", "bf16", True, ["imports torchvision", "attend to each other"]),
    ],
)
def test_the_doctor_knows_what_vllm_cannot_run_on_a_cpu(
    zoo, monkeypatch, family, precision, has_images, causes
):
    config = config_for(zoo(family), f"trainer.precision={precision}").with_values(
        {"has_images": has_images}
    )
    architecture = roles_of(config)["actor"].architecture()
    monkeypatch.setitem(sys.modules, "torchvision", None)
    problems = list(vllm_problems(config, architecture, runs_here=True))
    assert all(cause in problem for cause, problem in zip(causes, problems, strict=True))


def test_the_plan_allows_no_more_sequences_than_recurrent_states_fit():
    network = build_meta_model(
        tf.Qwen3_5TextConfig(hidden_size=2560, intermediate_size=9216), torch.bfloat16
    )
    planner = Planner(roles_of, {"actor": Shape(network)}, Hardware(devices=8, memory=24 * 2**30))
    plan = config_with("algorithm.adv_estimator=grpo", f"{ROLLOUT}.gpu_memory_utilization=0.7")
    # Each of 24 layers holds 32 matrices of 128 by 128 in fp32.
    assert planner.estimate(plan).state_bytes == 48 * 2**20
    assert 50 < planner.most_sequences(plan) < 150
