"""Make vLLM's CPU build schedule, and return chosen experts, as it does on a GPU.

These run inside a worker.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np


def schedule_asynchronously(_worker):
    """From now on, an engine here starts each step before it has read the output of the last."""
    from vllm.platforms.cpu import CpuPlatform

    update = CpuPlatform.check_and_update_config

    def update_and_keep(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(update_and_keep)


def core_of(engine):
    return engine._engine.engine_core.engine_core


def record_tokens_as_experts(engine):
    """Connect vLLM's own store of chosen experts, as a GPU's runner does.

    Each position "chooses" its token's id.
    """
    from vllm.distributed import get_tp_group
    from vllm.distributed.aux_output_connector import connector, worker

    if not get_tp_group().is_first_rank:
        return
    core = core_of(engine)
    runner = core.model_executor.driver_worker.model_runner
    capturer = SimpleNamespace(
        shape_per_token=(1, 1),
        output_dtype_name="int32",
        snapshot_routing_data=lambda rows: runner.input_ids.gpu[:rows, None, None].clone(),
    )
    with mock.patch.multiple(
        worker,
        RoutedExpertsCapturer=lambda **_: capturer,
        bind_routed_experts_capturer=lambda *_: None,
    ):
        store = worker.get_aux_output_connector(
            runner.model, core.vllm_config, core.scheduler.kv_cache_config
        )
    core.scheduler.aux_output_connector = connector.AuxOutputSchedulerConnector()
    execute, sample = runner.execute_model, runner.sample_tokens

    def execute_model(scheduled, *args, **options):
        store.begin_step(scheduled.aux_output_connector_metadata)
        return execute(scheduled, *args, **options)

    def sample_tokens(*args):
        ids = list(runner.input_batch.req_ids)
        batch = SimpleNamespace(
            req_ids=ids,
            query_start_loc_np=runner.query_start_loc.np.copy(),
            num_computed_tokens_np=runner.input_batch.num_computed_tokens_cpu[: len(ids)].copy(),
        )
        pending, later = store.prepare_output(batch), sample(*args)
        pending.enqueue_cpu_copy(np.ones(len(ids), int), np.zeros(len(ids), int))
        get_output = later.get_output

        def with_experts():
            output = get_output()
            output.aux_output_connector_output = pending.process_output()
            return output

        later.get_output = with_experts
        return later

    runner.execute_model, runner.sample_tokens = execute_model, sample_tokens
