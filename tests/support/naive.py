"""The textbook computation that Tandem must equal: one padded batch through stock transformers."""

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rollout.batch import Batch
from tests.support.models import VOCABULARY


def random_batch(seed=0, group_sizes=(4, 1, 3, 2, 3), vocabulary=VOCABULARY):
    """Uneven groups and lengths, a response of one token, and holes in the mask."""
    random = np.random.default_rng(seed)
    rows = []
    for size in group_sizes:
        prompt = random.integers(2, vocabulary, random.integers(1, 12)).tolist()
        rows += [
            (prompt, random.integers(2, vocabulary, random.integers(2, 15)).tolist())
            for _ in range(size)
        ]
    rows[1] = (rows[1][0], rows[1][1][:1])
    batch = Batch.of_rows(rows)
    mask = random.random(len(batch.mask)) > 0.15
    mask[batch.offsets[1:] - 1] = True
    return batch.with_columns(mask=mask)


def padded(batch, column):
    return pad_sequence([torch.tensor(row) for row in batch.split(column)], batch_first=True)


def _at_predictors(batch, run):
    prompts = [batch.prompts[group_id].token_ids for group_id in batch.groups]
    rows = [
        torch.tensor(np.concatenate(pair)).long()
        for pair in zip(prompts, batch.split(batch.token_ids), strict=True)
    ]
    attention_mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
    outputs = run(
        input_ids=pad_sequence(rows, batch_first=True),
        attention_mask=attention_mask,
        use_cache=False,
    )
    spans = [
        output[len(prompt) - 1 : len(row) - 1]
        for output, prompt, row in zip(outputs, prompts, rows, strict=True)
    ]
    return pad_sequence(spans, batch_first=True)


def logits(model, batch):
    return _at_predictors(batch, lambda **inputs: model(**inputs).logits)


def log_probs_and_entropy(model, batch, temperature=1.0):
    log_probs = (logits(model, batch) / temperature).log_softmax(-1)
    picked = log_probs.gather(-1, padded(batch, batch.token_ids).long()[..., None])[..., 0]
    return picked, -(log_probs.exp() * log_probs).sum(-1)


def values(model, batch):
    return _at_predictors(batch, lambda **inputs: model.score(model(**inputs).last_hidden_state))[
        ..., 0
    ]


def average(losses, mask, mode="token-mean", scale=None):
    sums = (losses * mask).sum(-1)
    return {
        "token-mean": lambda: sums.sum() / mask.sum(),
        "seq-mean-token-sum": lambda: sums.mean(),
        "seq-mean-token-mean": lambda: (sums / mask.sum(-1)).mean(),
        "seq-mean-token-sum-norm": lambda: sums.mean() / scale,
    }[mode]()


def ppo_losses(log_probs, old_log_probs, advantages):
    ratio = (log_probs - old_log_probs).exp()
    losses = torch.max(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2))
    return torch.where(advantages < 0, torch.min(losses, -3 * advantages), losses)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.clone()
        for name, p in trained.items()
    }


def relative_error(found, expected):
    """Of the worst tensor, where one that is all but zero is held to the scale of the largest."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(tensor.norm() for tensor in expected.values()) + 1e-30
    errors = [
        (found[name] - tensor).norm() / max(tensor.norm(), floor)
        for name, tensor in expected.items()
    ]
    return torch.stack(errors).max().item()
