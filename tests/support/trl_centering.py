"""TRL's own score centering, on flat tensors. Its trainer needs packages that are absent."""

import ast
import functools
from types import SimpleNamespace

import torch

from tests.support.peers import PEERS


@functools.cache
def statements():
    """Return those of `compute_loss` that lead from the log-probs to the loss of each token."""
    tree = ast.parse((PEERS / "trl/trainer/async_grpo_trainer.py").read_text())
    [method] = [node for node in ast.walk(tree) if getattr(node, "name", "") == "compute_loss"]
    lines = [ast.unparse(node) for node in method.body]
    first = lines.index("log_ratio = log_probs - old_log_probs")
    last = next(number for number, line in enumerate(lines) if "per_token_loss =" in line)
    return "\n".join(lines[first : last + 1])


def trl_losses(policy, tokens, advantages, sampler, top_ids, top_log_probs, band=(0.5, 5.0)):
    """`policy` has the log-probs of the whole vocabulary, and `sampler` those of `tokens`."""
    arguments = SimpleNamespace(
        score_centering=True,
        vllm_importance_sampling_clip_min=band[0],
        vllm_importance_sampling_clip_max=band[1],
    )
    at_top = policy.gather(-1, top_ids).masked_fill(top_log_probs.isinf(), 0)
    scope = {
        "torch": torch,
        "self": SimpleNamespace(args=arguments),
        "log_probs": policy.gather(-1, tokens[:, None])[:, 0],
        "old_log_probs": sampler,
        "advantages": advantages,
        "outputs": SimpleNamespace(score_log_probs=[at_top]),
        "inputs": {"sampler_log_probs": top_log_probs},
        "mask_bool": ...,
        "token_index": ...,
    }
    exec(statements(), scope)
    return scope["per_token_loss"]
