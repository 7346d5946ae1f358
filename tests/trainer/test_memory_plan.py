"""The memory planner, on the architectures of real models."""

import functools
import re

import pytest

from benchmarks.shapes import SHAPES
from tests.support.launches import ACTOR, MODEL, ROLLOUT, job_of
from trainer import doctor
from trainer.memory.estimate import Estimate, Hardware
from trainer.memory.plan import SHARE, advice, fastest, planned
from trainer.memory.shape import shapes_of
from workers.device import GIB

BUDGET, RECOMPUTE = f"{ACTOR}.ppo_max_token_len_per_gpu", f"{MODEL}.enable_gradient_checkpointing"


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    @functools.cache
    def overrides(model):
        SHAPES[model].save_pretrained(folder := tmp_path_factory.mktemp("shape"))
        return f"{MODEL}.path={folder}", "data.train_files=none", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.n=8"

    return overrides


def plan_of(overrides, devices, gib):
    config, hardware = job_of(*overrides), Hardware(devices, gib * GIB)
    plan = fastest(config, shapes := shapes_of(config), hardware)
    return plan, Estimate(plan, shapes, hardware).fits, list(advice(config, shapes, hardware))


def test_with_room_nothing_is_recomputed_or_offloaded(line):
    plan, fits, said = plan_of([*line("1.5B"), "data.train_batch_size=128"], 8, 80)
    assert (fits, said, plan.value(RECOMPUTE), plan.actor.fsdp_config.optimizer_offload) == (True, [], False, None)
    assert plan.value(BUDGET) == plan.rollout.log_prob_max_token_len_per_gpu >= 8192


@pytest.mark.parametrize(
    ("model", "way"), [("1.5B", f"{ACTOR}.fsdp_config.model_dtype=bf16"), ("7B", f"{MODEL}.lora_rank=32")]
)
def test_one_card_of_24_gb(line, model, way):
    launch = [*line(model), "data.max_response_length=2048", f"{ACTOR}.use_kl_loss=true"]
    _, fits, [said] = plan_of(launch, 1, 23.6)
    assert not fits and way in said
    plan, fits, said = plan_of([*launch, way], 1, 23.6)
    assert (fits, said, plan.value(RECOMPUTE)) == (True, [], True)
    assert model == "1.5B" or (plan.actor.fsdp_config.param_offload and plan.value(SHARE) > 0.7)


@pytest.mark.parametrize(
    ("own", "verdict"),
    [
        ([f"{BUDGET}=65536", f"{RECOMPUTE}=false"], "unlikely to fit. These should"),
        ([f"{BUDGET}=1024", f"{RECOMPUTE}=true"], "run faster"),
    ],
)
def test_the_users_values_stand_and_the_advice_works(line, own, verdict):
    plan, _, [said] = plan_of([*line("7B"), *own], 8, 80)
    assert verdict in said and f"{BUDGET}={plan.value(BUDGET)}" == own[0]
    assert plan_of([*line("7B"), *own, *said.partition(": ")[2].split()], 8, 80)[1:] == (True, [])


def test_long_responses_are_told_of_sequence_parallelism(line):
    launch = [*line("7B"), "data.max_response_length=131072"]
    _, fits, [said] = plan_of(launch, 8, 80)
    assert not fits and "data.max_response_length=65536" in said
    assert plan_of([*launch, re.search(r"\S*ulysses\w*=\d", said)[0]], 8, 80)[1]


def test_the_doctors_table_and_that_it_never_blocks(line, capsys, messages):
    doctor.main([*line("7B"), "algorithm.adv_estimator=gae", "--gpu-memory=16", "trainer.n_gpus_per_node=2"])
    rows = [row[:18].strip() for row in capsys.readouterr().out.splitlines()]
    assert rows[1:6] == ["generation", "sync", "log-prob passes", "update", "host, per node"]
    assert rows[-1] == "The launch is unli"
    unknown = job_of("data.train_files=none", f"{MODEL}.path=./absent")
    assert planned(unknown, Hardware(1, GIB)) is unknown and "cannot be planned" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("case", [0, 4, 8])
def test_the_estimate_is_within_15_percent_of_torchs_tracker(case):
    from benchmarks.memory_estimate import CASES, compare

    estimated, tracked = compare(CASES[case])
    assert estimated == pytest.approx(tracked, rel=0.15)
