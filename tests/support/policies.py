"""A session's policies on real workers, and the same training on stock transformers and peft."""

import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from safetensors.torch import load_file

from tandem_internal.session_values import Adam
from tests.support import naive
from tests.support.launches import MODEL
from tests.support.workers import RecordingWorker, config_for
from trainer.algorithms.roles import actor_role
from trainer.cluster.start import start_workers
from workers.losses.objectives import Loss, like

HOSTING = f"{MODEL}.lora_rank=8"
# With so large an epsilon, rounding in a gradient near zero cannot flip the sign of a step.
ADAM = Adam(lr=0.02, betas=(0.8, 0.9), eps=1e-2, weight_decay=0.1, grad_clip=20)


def session_roles(config):
    hosts = config.model.uses_lora
    return {"actor": replace(actor_role(config), hosts_adapters=hosts, has_images=False)}


@contextmanager
def session_workers(folder, *overrides):
    """Start one worker in this process. With `HOSTING`, its actor hosts adapters."""
    with tempfile.TemporaryDirectory() as run:
        place = "trainer.launcher=local", f"trainer.default_local_dir={run}"
        config = config_for(folder, *place, *overrides)
        with start_workers(config, session_roles, Path(run), worker_class=RecordingWorker) as up:
            yield up


def weighted_batch(seed, **options):
    batch = naive.random_batch(seed, **options)
    weights = np.random.default_rng(seed).normal(size=len(batch.mask)) * batch.mask
    return batch.with_columns(advantages=weights.astype(np.float32))


def weighted_loss(outputs, batch, totals):
    log_probs = outputs["log_probs"]
    return Loss(-(like(log_probs, batch.advantages) * log_probs).sum())


def log_probs(scorer, batch):
    return batch.trained(scorer.forward(batch, old_log_probs="log_probs").old_log_probs)


def step(policy, batch, adam=ADAM):
    policy.forward_backward(batch, weighted_loss)
    return policy.optim_step(adam)["grad_norm"]


def saved_tensors(policy, folder):
    """Return an adapter's weights and optimizer state."""
    policy.save(folder, with_optimizer=True)
    files = folder.glob("*.safetensors")
    return {name: one.clone() for file in files for name, one in load_file(file).items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


class Stock:
    """A model's folder, with any adapter's, trained by torch's AdamW on padded batches."""

    def __init__(self, model, adapter=None):
        import peft

        has_images = hasattr(tf.AutoConfig.from_pretrained(model), "vision_config")
        kind = tf.AutoModelForImageTextToText if has_images else tf.AutoModelForCausalLM
        self.model = kind.from_pretrained(model, attn_implementation="eager", dtype=torch.float32)
        if adapter:
            self.model = peft.PeftModel.from_pretrained(self.model, adapter, is_trainable=True)
        self.model.eval()
        self.trained = {n: one for n, one in self.model.named_parameters() if one.requires_grad}
        self.adamw = torch.optim.AdamW(
            self.trained.values(), ADAM.lr, ADAM.betas, ADAM.eps, ADAM.weight_decay
        )

    @torch.no_grad()
    def log_probs(self, batch):
        padded = naive.log_probs_and_entropy(self.model, batch)[0]
        return padded[naive.padded(batch, batch.mask)].numpy()

    def step(self, batch):
        """Return the loss and the gradient's norm."""
        padded = naive.log_probs_and_entropy(self.model, batch)[0]
        loss = -(padded * naive.padded(batch, batch.advantages)).sum()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), ADAM.grad_clip)
        self.adamw.step()
        self.adamw.zero_grad()
        return loss.item(), norm.item()

    def adapter_tensors(self):
        """Return what `saved_tensors` must."""
        named = {name.replace(".default", ""): one for name, one in self.trained.items()}
        return {name: one.detach() for name, one in named.items()} | {
            f"{name}/{kind}": value
            for name, one in named.items()
            for kind, value in self.adamw.state[one].items()
        }


def assert_trains_like(policy, stock, steps=3, tolerance=1e-3, between=lambda: None):
    """Compare some steps, each of two passes, after each of which `between` is called."""
    for seed in range(steps):
        batch, loss = weighted_batch(seed), 0
        for rows in batch.cut([0, 1, len(batch)]):  # One row leaves a second rank with filler.
            scored = policy.forward_backward(rows, weighted_loss, old_log_probs="log_probs")
            loss -= scored.advantages @ scored.old_log_probs
            between()
        norm = policy.optim_step(ADAM)["grad_norm"]
        expected_loss, expected_norm = stock.step(batch)
        np.testing.assert_allclose(loss, expected_loss, atol=20 * tolerance)
        np.testing.assert_allclose(norm, expected_norm, rtol=tolerance)
    np.testing.assert_allclose(log_probs(policy, batch), stock.log_probs(batch), atol=5 * tolerance)
