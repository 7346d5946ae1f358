"""The memory planner, on the architectures of real models."""

import functools
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks.shapes import SHAPES
from rollout.batch import Batch
from single_controller.base import Dispatch, register
from tests.support.launches import ACTOR, MODEL, ROLLOUT, job_of
from tests.support.simulated_cuda import simulated_cuda
from tests.support.workers import local_workers
from trainer import doctor
from trainer.algorithms.registry import roles_of
from trainer.memory.advice import TENSOR_PARALLEL, advice, cache_summary, report
from trainer.memory.estimate import Hardware, ModelMemory, total_bytes
from trainer.memory.launch_plan import LaunchPlan
from trainer.memory.plan import GPU_MEMORY_UTILIZATION, Planner
from trainer.memory.shape import shapes_of
from trainer.memory.workload import Workload
from workers.colocated import ColocatedWorker
from workers.device_worker import DeviceMemory, DeviceSpeed
from workers.runtime.device import GIB

BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu"
CHECKPOINTING = f"{MODEL}.enable_gradient_checkpointing"
PPO = "algorithm.adv_estimator=gae"
NVLINK, PCIE, ETHERNET = (DeviceSpeed(7e14, bandwidth) for bandwidth in (3.5e11, 1.5e10, 2e9))


@pytest.fixture(scope="module")
def launch_of(tmp_path_factory):
    """Give a function that returns a GRPO launch's overrides for a model without weights."""

    @functools.cache
    def overrides(model):
        SHAPES[model].save_pretrained(folder := tmp_path_factory.mktemp("shape"))
        return (
            f"{MODEL}.path={folder}",
            "data.train_files=none",
            "algorithm.adv_estimator=grpo",
            f"{ROLLOUT}.n=8",
        )

    return overrides


def planner_of(overrides, devices, gib, speed=None):
    config = job_of(*overrides)
    return Planner(
        roles_of, shapes_of(roles_of(config)), Hardware(devices, gib * GIB, speed=speed)
    ), config


def plan_of(overrides, devices, gib, speed=None):
    planner, config = planner_of(overrides, devices, gib, speed)
    plan = planner.fastest(config)
    return plan, planner.estimate(plan).fits(), list(advice(planner, config))


def launch_plan(overrides, workload, *measurements):
    """Return a plan whose workers only report these free GiB out of 80, one after the other."""
    memories = iter([DeviceMemory(80 * GIB, free * GIB, 2)] for free in measurements)
    group = SimpleNamespace(
        world_size=1, measure_memory=memories.__next__, configure=lambda _: None
    )
    config = job_of(*overrides)
    return LaunchPlan(config, roles_of, workload, group)


@pytest.mark.parametrize(
    ("model", "devices", "options"), [("1.5B", 1, []), ("7B", 8, []), ("7B", 8, [PPO])]
)
def test_the_engine_gets_all_free_memory_and_training_leaves_a_tenth(
    launch_of, model, devices, options
):
    planner, config = planner_of(
        [*launch_of(model), "data.train_batch_size=8", *options], devices, 79.2
    )
    phases = planner.estimate(planner.fastest(config)).phases()
    peaks = {name: total_bytes(parts) / GIB for name, parts in phases.items()}
    assert 79.2 - 4 < peaks["generation"] <= 79.2 - 3
    assert max(peaks["update"], peaks["log-prob passes"]) <= 0.9 * 79.2


def test_a_plan_does_not_depend_on_what_an_algorithm_calls_its_models(launch_of):
    def renamed(config):
        names = {"actor": "actor", "ref": "critic", "critic": "baseline"}
        return {names[name]: role for name, role in roles_of(config).items()}

    planner, config = planner_of([*launch_of("7B"), PPO, f"{ACTOR}.use_kl_loss=true"], 8, 40)
    other = Planner(renamed, shapes_of(renamed(config)), planner.hardware)
    lines = list(report(other, config))
    assert lines == list(report(planner, config))
    assert "ref.fsdp_config.param_offload=true" in " ".join(lines)


def test_an_engine_that_never_sleeps_shares_the_gpu_with_the_update(launch_of):
    plan, fits, _ = plan_of([*launch_of("1.5B"), f"{ROLLOUT}.free_cache_engine=false"], 1, 80)
    assert fits and 0.1 < plan.value(GPU_MEMORY_UTILIZATION) < 0.6


@pytest.mark.parametrize(("prompt", "response", "samples"), [(2048, 1024, 8), (3072, 600, 16)])
def test_checkpointing_is_preferred_to_repeating_a_long_prompt(
    launch_of, prompt, response, samples
):
    lengths = [
        f"data={{max_prompt_length:{prompt},max_response_length:{response}}}",
        f"{ROLLOUT}.n={samples}",
    ]
    planner, config = planner_of([*launch_of("7B"), *lengths], 4, 80)
    plan = planner.fastest(config)
    assert plan.value(CHECKPOINTING) and plan.value(BUDGET) >= prompt + samples * response
    assert (
        not replace(planner, workload=Workload(prompt_tokens=50))
        .fastest(config)
        .value(CHECKPOINTING)
    )


def test_traffic_is_counted_in_the_tokens_that_could_be_computed_meanwhile(launch_of):
    planner, config = planner_of(launch_of("7B"), 8, 80)
    actor = ModelMemory(
        roles_of(config)["actor"], planner.shapes["actor"], config, planner.hardware
    )
    # For each weight, a rank sends 7/8 of two bf16 copies and an fp32 gradient, and a token takes
    # six FLOPs.
    assert actor.traffic_tokens(0, PCIE) == pytest.approx(7 / 8 * (2 + 2 + 4) / 1.5e10 * 3.5e14 / 6)


def test_slow_links_get_larger_micro_batches_and_fast_ones_change_nothing(launch_of):
    unmeasured, fast, slow = (
        plan_of(launch_of("7B"), 8, 80, speed) for speed in (None, NVLINK, PCIE)
    )
    assert fast == unmeasured
    assert not fast[0].value(CHECKPOINTING)
    assert fast[0].value(BUDGET) <= 16384
    assert slow[0].value(CHECKPOINTING) and slow[0].value(BUDGET) > 16384 and slow[1:] == (True, [])


@pytest.mark.parametrize(
    ("model", "options"),
    [("0.5B", []), ("7B", [f"{ACTOR}.ppo_mini_batch_size=8", "data.max_response_length=256"])],
)
def test_slow_links_change_nothing_if_the_model_is_sent_once_per_mini_batch_anyway(
    launch_of, model, options
):
    unmeasured, slow = (
        plan_of([*launch_of(model), *options], 8, 80, speed)[0] for speed in (None, PCIE)
    )
    assert (slow.value(BUDGET), slow.value(CHECKPOINTING)) == (unmeasured.value(BUDGET), False)


def test_the_advice_for_slow_links(launch_of):
    remarks = plan_of([*launch_of("7B"), f"{BUDGET}=4096"], 8, 80, PCIE)[2]
    assert "run faster" in remarks[0] and "Larger micro-batches" in remarks[1]
    [remark] = plan_of([*launch_of("7B"), "trainer.nnodes=2"], 16, 80, ETHERNET)[2]
    assert remark.endswith(f"should fit: {ACTOR}.fsdp_config.fsdp_size=8")


def test_a_launch_plans_for_its_slowest_link(launch_of, messages):
    config = job_of(*launch_of("7B"), "trainer.device=cuda")
    group = SimpleNamespace(
        world_size=8,
        measure_memory=lambda: [DeviceMemory(80 * GIB, 78 * GIB, 2)],
        measure_speed=lambda shard_ranks: [NVLINK] * (shard_ranks - 1) + [PCIE],
    )
    plan = LaunchPlan(config, roles_of, Workload(), group)
    plan.revise()
    assert plan.config.value(BUDGET) > 16384
    assert "gathered at 15 GB/s among 8 devices" in messages.text


def test_a_small_kv_cache_is_reported_with_the_tensor_parallel_size_that_helps(launch_of):
    launch = [
        *launch_of("30B-A3B"),
        "data={train_batch_size:256,max_response_length:16384}",
        "trainer.nnodes=4",
    ]
    planner, config = planner_of(launch, 32, 80)
    summary = cache_summary(planner, planner.fastest(config))
    [cached] = re.findall(r"holds ([\d.]+) sequences of the full 16,896 .* up to 64 ", summary)
    [remark] = advice(planner, config)
    assert float(cached) < 12 and f"{TENSOR_PARALLEL}=4 " in remark
    assert plan_of([*launch, f"{TENSOR_PARALLEL}=4"], 32, 80)[1:] == (True, [])


def test_the_update_is_planned_from_what_is_free_once_the_engine_sleeps(launch_of):
    spacious, cramped = (launch_plan(launch_of("1.5B"), Workload(), 79, free) for free in (79, 55))
    utilization = cramped.config.value(GPU_MEMORY_UTILIZATION)
    for plan in (spacious, cramped):
        plan.revise()
    assert cramped.config.value(GPU_MEMORY_UTILIZATION) == utilization
    assert cramped.config.value(BUDGET) < spacious.config.value(BUDGET) or cramped.config.value(
        CHECKPOINTING
    )


def test_the_worker_measures_what_the_engine_keeps_in_its_sleep(tiny_model, messages):
    class WithGraphs(ColocatedWorker):
        @register(Dispatch.ONE_TO_ALL)
        def start_engine(self, settings):
            self.graphs = torch.empty(2**30, dtype=torch.uint8, device="cuda")
            super().start_engine(settings)

    with (
        simulated_cuda(gib=24),
        local_workers(tiny_model(), "trainer.device=cuda", worker_class=WithGraphs),
    ):
        assert "Planned for 24 GiB a device, of which 23.0 are free" in messages.text


def test_on_a_cpu_the_default_budget_keeps_a_group_together_if_memory_allows(tiny_model):
    batch = Batch.of_rows([([prompt] * 400, [7] * 100) for prompt in (2, 3) for _ in range(8)])
    with local_workers(
        tiny_model(), "data={max_prompt_length:400,max_response_length:100}"
    ) as workers:
        workers.with_old_log_probs(batch)
        assert workers.models.planner.last.largest == 400 + 8 * 100
    with local_workers(tiny_model(), f"{BUDGET}=1024") as workers:
        workers.with_old_log_probs(batch)
        assert workers.models.planner.last.largest < 1024


def test_with_ample_memory_there_is_no_checkpointing_or_offload(launch_of):
    plan, fits, remarks = plan_of([*launch_of("1.5B"), "data.train_batch_size=128"], 8, 80)
    assert fits and not remarks
    assert plan.value(CHECKPOINTING) is False and plan.actor.fsdp_config.optimizer_offload is None
    assert plan.rollout.log_prob_max_token_len_per_gpu > plan.value(BUDGET) >= 8192


@pytest.mark.parametrize(
    ("model", "fix"),
    [
        ("1.5B", f"{ACTOR}.fsdp_config.model_dtype=bf16"),
        pytest.param("7B", f"{MODEL}.lora_rank=32", marks=pytest.mark.slow),
    ],
)
def test_the_advice_for_one_gpu_of_24_gb_works(launch_of, model, fix):
    launch = [*launch_of(model), "data.max_response_length=2048", f"{ACTOR}.use_kl_loss=true"]
    _, fits, [remark] = plan_of(launch, 1, 23.6)
    assert not fits and fix in remark
    plan, fits, remarks = plan_of([*launch, fix], 1, 23.6)
    assert plan.value(CHECKPOINTING)
    assert fits or "leaves less than a tenth of the GPU free" in remarks[0]
    assert model == "1.5B" or (
        plan.actor.fsdp_config.param_offload and plan.value(GPU_MEMORY_UTILIZATION) > 0.7
    )


def test_qlora_is_suggested_where_lora_does_not_fit(launch_of):
    launch = ["--entry=sft", launch_of("7B")[0], "data.train_files=none"]
    _, fits, [remark] = plan_of(launch, 1, 15)
    qlora = [f"{MODEL}.lora_rank=32", f"{MODEL}.load_in_4bit=true"]
    assert not fits and " ".join(qlora) in remark
    assert plan_of([*launch, *qlora], 1, 15)[1]


@pytest.mark.parametrize(
    ("user_values", "verdict"),
    [
        ([f"{BUDGET}=65536", f"{CHECKPOINTING}=false"], "unlikely to fit. These should"),
        ([f"{BUDGET}=1024", f"{CHECKPOINTING}=true"], "run faster"),
    ],
)
def test_the_users_values_stand_and_the_advice_works(launch_of, user_values, verdict):
    plan, _, [remark] = plan_of([*launch_of("7B"), *user_values], 8, 80)
    assert verdict in remark and f"{BUDGET}={plan.value(BUDGET)}" == user_values[0]
    advised = remark.partition(": ")[2].split()
    assert plan_of([*launch_of("7B"), *user_values, *advised], 8, 80)[1:] == (True, [])


def test_sequence_parallelism_is_suggested_for_long_responses(launch_of):
    launch = [*launch_of("7B"), "data.max_response_length=131072"]
    _, fits, [remark] = plan_of(launch, 8, 80)
    assert not fits and "data.max_response_length=65536" in remark
    assert plan_of([*launch, re.search(r"\S*ulysses\w*=\d", remark)[0]], 8, 80)[1]


def test_the_doctors_table_and_that_it_never_blocks(launch_of, capsys, messages):
    doctor.main(
        [
            *launch_of("7B"),
            "algorithm.adv_estimator=gae",
            "--gpu-memory=16",
            "trainer.n_gpus_per_node=2",
        ]
    )
    rows = [row[:18].strip() for row in capsys.readouterr().out.splitlines()]
    assert rows[1:6] == ["generation", "sync", "log-prob passes", "update", "host, per node"]
    assert rows[-1] == "The launch is unli"
    unknown = launch_plan(["data.train_files=none", f"{MODEL}.path=./absent"], Workload(), 80)
    unknown.revise()
    assert unknown.config.value(BUDGET) is None and "cannot be planned" in messages.text


@pytest.mark.slow
@pytest.mark.parametrize("case", [0, 4, 8, 14, 16])
def test_the_estimate_is_within_15_percent_of_torchs_tracker(case):
    from benchmarks.memory_estimate import CASES, compare

    estimated, tracked = compare(CASES[case])
    assert estimated.memory == pytest.approx(tracked.memory, rel=0.15)


@pytest.mark.slow
def test_expert_parallelism_sends_a_quarter_of_what_plain_fsdp_does():
    from benchmarks.memory_estimate import CASES, compare

    (plain_estimate, plain), (estimate, divided) = compare(CASES[9]), compare(CASES[10])
    assert plain.sent > 4 * divided.sent
    assert (*plain_estimate, *estimate) == pytest.approx((*plain, *divided), rel=0.15)


@pytest.mark.parametrize(
    ("model", "nodes", "options", "size"),
    [
        ("30B-A3B", 1, [], 8),
        ("30B-A3B", 4, [], 8),
        ("30B-A3B", 4, [f"{ACTOR}.fsdp_config.fsdp_size=4"], 4),
        ("30B-A3B", 1, [f"{ACTOR}.fsdp_config.expert_parallel_size=2"], 2),
        ("gpt-oss-120b", 8, [], 8),
        ("tiny experts", 1, [], 1),
        ("7B", 1, [], None),
    ],
)
def test_the_plan_divides_the_experts_of_a_large_model_within_a_node(
    launch_of, model, nodes, options, size
):
    line = [*launch_of(model), f"trainer.nnodes={nodes}", f"{ACTOR}.use_kl_loss=true", *options]
    planner, config = planner_of(line, 8 * nodes, 80)
    plan = planner.fastest(config)
    assert plan.actor.fsdp_config.expert_parallel_size == size
    assert (plan.ref.fsdp_config.expert_parallel_size is None) == (size is None)


def test_separate_engines_get_their_devices_whole_and_cost_the_trainer_no_offload(
    launch_of, capsys
):
    line = [*launch_of("7B"), "data.max_response_length=16384", "trainer.n_gpus_per_node=4"]
    separate = [*line, "trainer.v1.trainer_mode=separate_async", f"{ROLLOUT}.n_gpus_per_node=2"]
    (planner, shared), (_, own) = planner_of(line, 4, 80), planner_of(separate, 4, 80)
    shared, own = planner.fastest(shared), planner.fastest(own)
    assert shared.actor.fsdp_config.optimizer_offload
    assert not own.actor.fsdp_config.optimizer_offload
    phases = planner.estimate(own).phases()
    assert "idle models" not in phases["generation"] and "engine weights" not in phases["sync"]
    assert 0.95 * 80 < total_bytes(phases["generation"]) / GIB < 80
    assert phases["sync"]["buckets"] >= GIB
    doctor.main(["--gpu-memory=80", *separate])
    assert "4 device(s) that train and 2 that generate" in capsys.readouterr().out
