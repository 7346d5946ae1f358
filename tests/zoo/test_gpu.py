"""Each family on a real GPU, with its kernels and in bf16.

These tests need neither Ray nor vLLM.
"""

import pytest
import torch

from benchmarks.gpu.update import relative_distance
from tests.support.launches import ACTOR, job_of, letter_task, read_metrics, series
from tests.support.workers import RecordingWorker, local_workers
from tests.workers.test_gradient import expected_actor_gradient, training_batch
from tests.zoo.checkpoints import REFERENCE, stock_model
from tests.zoo.families import BYTES, FAMILIES
from tests.zoo.test_training import SHORT
from trainer.run.launch import launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
ON_THE_GPU = ["trainer.device=cuda", "trainer.precision=bf16"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_is_as_close_as_that_of_stock_transformers_in_bf16_and_a_run_resumes(
    zoo, name, tmp_path
):
    folder, batch = zoo(name), training_batch(vocabulary=BYTES)
    with local_workers(
        folder, *ON_THE_GPU, worker_class=RecordingWorker, has_images=False
    ) as workers:
        model = workers.models["actor"].info
        assert (model.unpackable_because, model.kernel != "sdpa") == (None, True)
        workers.update_actor(batch, lr=0)
        found = {
            name: tensor.cpu() for name, tensor in workers.group.gradients("actor")[0][0].items()
        }
        assert workers.group.worker.device.compiler.failure is None
    exact = expected_actor_gradient(stock_model(folder / REFERENCE), batch)
    rounded = expected_actor_gradient(stock_model(folder / REFERENCE).bfloat16(), batch)
    exact = {name: exact[name] for name in found}
    assert relative_distance(found, exact) < 2 * relative_distance(rounded, exact)

    line = [*letter_task(tmp_path, folder), *SHORT, *ON_THE_GPU, f"{ACTOR}.use_torch_compile=false"]
    for steps in (1, 2):
        launch(job_of(*line, f"trainer.total_training_steps={steps}"))
    assert max(series(read_metrics(tmp_path), "rollout_corr/log_prob_abs_diff")) < 0.1
