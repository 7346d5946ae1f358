"""Sampling for vLLM on a CPU, with two random numbers a token where vLLM draws one a logit."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from rollout.engines.builtin.sampling import draw

# A cumulative sum is serial, so the draw picks a block of the vocabulary first, and then a token in
# that block.
BLOCK_TOKENS = 256
DRAWN_TOKENS = "drawn_tokens"
"""The extra argument that says for how many tokens a request has used its seed before a pause."""


def use_inverse_cdf(sampler: Any) -> None:
    sampler.topk_topp_sampler.forward = sample
    sampler.gather_logprobs = _sampled_log_probs


def skip_drawn_numbers(runner: Any) -> None:
    """Let the generator of a request with `DRAWN_TOKENS` go on from where a pause left it."""
    update_states = runner._update_states

    def update_and_skip(scheduled: Any) -> Any:
        result = update_states(scheduled)
        for new in scheduled.scheduled_new_reqs:
            drawn = (new.sampling_params.extra_args or {}).get(DRAWN_TOKENS)
            if drawn and (generator := runner.requests[new.req_id].generator):
                torch.rand(drawn, 2, dtype=torch.float64, generator=generator)
        return result

    runner._update_states = update_and_skip


def sample(
    logits: Tensor,
    generators: dict[int, torch.Generator],
    top_k: Tensor | None,
    top_p: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return a token for each row, and the log-probs that it was drawn from.

    `generators` has the seeded rows'.
    """
    log_probs = apply_top_k_top_p(logits, top_k, top_p).log_softmax(-1, dtype=torch.float32)
    rows, vocabulary = log_probs.shape
    uniform = torch.stack(
        [torch.rand(2, dtype=torch.float64, generator=generators.get(row)) for row in range(rows)]
    )
    padded = pad(log_probs, (0, -vocabulary % BLOCK_TOKENS), value=-torch.inf)
    blocks = padded.exp_().view(rows, -1, BLOCK_TOKENS)
    block = draw(blocks.sum(-1), uniform[:, 0])
    tokens = block * BLOCK_TOKENS + draw(blocks[torch.arange(rows), block], uniform[:, 1])
    # Logits of NaN lead past the last token. The trainer reports their log-probs, so vLLM must not
    # fail first.
    return tokens.clamp_(max=vocabulary - 1), log_probs


def _sampled_log_probs(log_probs: Tensor, top_count: int, token_ids: Tensor) -> LogprobsTensors:
    """Gather the sampled and the likeliest tokens' log-probs, but no rank, which nothing reads."""
    ids = token_ids[:, None]
    if top_count:
        ids = torch.cat([ids, log_probs.topk(top_count).indices], dim=1)
    return LogprobsTensors(ids.int(), log_probs.gather(-1, ids), torch.ones_like(token_ids))
