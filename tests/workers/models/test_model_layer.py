"""Attention kernels, the chunked head and the start-up probes, in one process."""

import itertools
import sys
import types

import numpy as np
import pytest
import torch
import transformers as tf

from config.errors import UserError
from tests.support.models import SIZES, architecture
from workers.attention import flash as fused
from workers.attention import kernels
from workers.attention.choice import first_working_kernel
from workers.batching.packing import Segments
from workers.models import head
from workers.models.probe import check_head, enable_packing
from workers.models.token_model import PolicyModel

CPU = torch.device("cpu")


def by_the_book(query, key, value, query_offsets, key_offsets, scale, left):
    """Variable-length attention as FlashAttention documents it: aligned at the bottom right."""
    outputs = []
    for index in range(len(query_offsets) - 1):
        q = query[query_offsets[index] : query_offsets[index + 1]]
        k, v = (
            x[key_offsets[index] : key_offsets[index + 1]].repeat_interleave(2, 1)
            for x in (key, value)
        )
        back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        scores = scores.masked_fill((back < 0) | ((back > left) & (left >= 0)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v))
    return torch.cat(outputs)


def log_sum_exp(query, key, query_offsets, key_offsets, scale, left):
    """Return it as the kernels do: as [heads, tokens], and without a gradient."""
    sums = []
    for queries, keys in zip(
        *(itertools.pairwise(offsets) for offsets in (query_offsets, key_offsets)), strict=True
    ):
        q, k = query[slice(*queries)], key[slice(*keys)].repeat_interleave(2, 1)
        back = torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))
        scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
        sums.append(
            scores.masked_fill((back < 0) | ((back > left) & (left >= 0)), -torch.inf).logsumexp(-1)
        )
    return torch.cat(sums, 1).detach()


def install_flash_attn(monkeypatch, function):
    monkeypatch.setitem(
        sys.modules, "flash_attn", types.SimpleNamespace(flash_attn_varlen_func=function)
    )


@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_gpu_kernels_are_called_so_that_they_equal_sdpa(monkeypatch, has_sinks):
    def flash(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *,
        softmax_scale,
        causal,
        window_size,
        return_attn_probs=False,
    ):
        assert (causal, max_seqlen_q, max_seqlen_k, cu_seqlens_q.dtype) == (True, 5, 9, torch.int32)
        options = cu_seqlens_q, cu_seqlens_k, softmax_scale, window_size[0]
        output = by_the_book(q, k, v, *options)
        return (output, log_sum_exp(q, k, *options), None) if return_attn_probs else output

    def varlen(
        q,
        k,
        v,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        *,
        scale,
        window_size,
        enable_gqa,
        return_aux=None,
    ):
        assert (window_size[1], type(window_size), enable_gqa) == (0, tuple, True)
        options = cu_seq_q, cu_seq_k, scale, window_size[0]
        output = by_the_book(q, k, v, *options)
        return (output, log_sum_exp(q, k, *options)) if return_aux else output

    install_flash_attn(monkeypatch, flash)
    monkeypatch.setattr(fused, "varlen_attn", varlen)
    monkeypatch.setattr("workers.attention.choice.PROBE_TOLERANCE", 1e-5)
    for kernel in (fused.flash_attn_kernel, fused.varlen_kernel):
        assert first_working_kernel([kernel], CPU, torch.float32, 8, has_sinks) is kernel


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("largest", [0, 2**20])
def test_bf16_on_a_cpu_keeps_large_scores_apart(monkeypatch, window, largest):
    """As in Qwen2, the keys share an offset far larger than their differences."""
    monkeypatch.setattr("workers.attention.short.MAX_SCORES", largest)
    torch.manual_seed(0)
    segments = Segments([40, 30], [np.arange(40), np.arange(70)], CPU)
    query, key, value, weights = (
        torch.randn(n, heads, 64) for n, heads in ((70, 4), (110, 2), (110, 2), (70, 4))
    )
    query[..., 0] = key[..., 0] = 128
    low = [heads.bfloat16().requires_grad_() for heads in (query, key, value)]
    exact = [heads.detach().float().requires_grad_() for heads in low]
    found = kernels.sdpa_kernel(*low, segments, kernels.Scores(None, window))
    expected = by_the_book(
        *exact, segments.query_offsets, segments.key_offsets, None, (window or 0) - 1
    )
    pairs = [
        (output, *torch.autograd.grad((output * weights).sum(), x))
        for output, x in ((found, low), (expected, exact))
    ]
    for ours, theirs in zip(*pairs, strict=True):
        assert (ours - theirs)[..., 1:].norm() < 0.02 * theirs[..., 1:].norm()


def test_a_kernel_that_is_wrong_or_broken_is_passed_over(monkeypatch, messages):
    def without_window(q, k, v, cu_seqlens_q, cu_seqlens_k, **_):
        return by_the_book(q, k, v, cu_seqlens_q, cu_seqlens_k, None, left=-1)

    install_flash_attn(monkeypatch, without_window)
    # torch's has no CPU implementation.
    candidates = [fused.flash_attn_kernel, fused.varlen_kernel]
    assert first_working_kernel(candidates, CPU, torch.float32, 8) is kernels.sdpa_kernel
    assert [line.split()[0] for line in messages.messages] == ["flash_attn_kernel", "varlen_kernel"]
    assert "its output is off by" in messages.messages[0]


@pytest.mark.parametrize("factor", [0, 1.1, 2])
@pytest.mark.parametrize("which", range(3))
def test_a_kernel_with_a_right_output_and_a_wrong_gradient_is_passed_over(which, factor):
    def kernel(*inputs):
        right = inputs[which]
        wrong = right.detach() + factor * (right - right.detach())
        return kernels.sdpa_kernel(*inputs[:which], wrong, *inputs[which + 1 :])

    assert first_working_kernel([kernel], CPU, torch.bfloat16, 128) is kernels.sdpa_kernel


@pytest.mark.parametrize("window", [None, 3])
def test_torchs_own_varlen_accepts_the_call(window):
    meta = torch.device("meta")
    segments = Segments([5, 4], [np.arange(5), np.arange(9)], meta)
    shapes = [(9, 4, 64), (14, 2, 64), (14, 2, 64)]
    inputs = [
        torch.empty(shape, device=meta, dtype=torch.bfloat16, requires_grad=True)
        for shape in shapes
    ]
    output = fused.varlen_kernel(*inputs, segments, kernels.Scores(0.1, window))
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), inputs)] == shapes


@pytest.mark.parametrize("rows", [(1, 1, 0), (3, 2, 3), (100, 3, 100), (100, 100, 0)])
@pytest.mark.parametrize("transform", [head.LogitTransform(), head.LogitTransform(0.5, 2.0, 0.7)])
def test_the_chunked_head_equals_autograd(monkeypatch, rows, transform):
    monkeypatch.setitem(head.SIZES, "cpu", head.HeadSizes(*(11 * count for count in rows)))
    torch.manual_seed(0)
    hidden, linear = torch.randn(7, 5, requires_grad=True), torch.nn.Linear(5, 11)
    predictor_of = np.array([0, 1, 2, 0, 3, 4, 5, 6, 0])
    targets = torch.tensor([4, 1, 2, 4, 9, 0, 10, 3, 5])
    logits = linear(hidden)[predictor_of] * transform.scale
    if transform.softcap:
        logits = transform.softcap * (logits / transform.softcap).tanh()
    policy = torch.distributions.Categorical(logits=logits / transform.temperature)
    weights = torch.randn(2, 9)

    def with_gradients(outputs):
        return outputs, torch.autograd.grad(
            (torch.stack(outputs) * weights).sum(), [hidden, *linear.parameters()]
        )

    found = with_gradients(head.token_log_probs(hidden[predictor_of], linear, targets, transform))
    torch.testing.assert_close(found, with_gradients((policy.log_prob(targets), policy.entropy())))


def policy_of(config):
    torch.manual_seed(0)
    return PolicyModel(tf.AutoModelForCausalLM.from_config(config).eval(), temperature=1.0)


def test_the_probe_finds_a_leak_that_no_config_declares():
    model = policy_of(architecture("llama"))
    model.network.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert (
        enable_packing(model, kernels.sdpa_kernel, CPU)
        == "a packed row changed when its neighbour did"
    )
    assert model.network.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (tf.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2), None),
        (
            tf.BloomConfig(vocab_size=64, hidden_size=32, n_layer=1, n_head=2),
            "its attention cannot be replaced",
        ),
        (
            tf.LlamaConfig(
                **SIZES, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
            ),
            "its rotary positions depend on the longest row",
        ),
    ],
)
def test_which_models_are_packed(config, reason):
    assert enable_packing(policy_of(config), kernels.sdpa_kernel, CPU) == reason


def test_a_head_that_is_not_repeated_is_refused():
    model = policy_of(architecture("llama"))
    check_head(model, CPU, torch.float32)
    model.network.lm_head.register_forward_hook(lambda _, __, logits: logits * 3)
    with pytest.raises(UserError, match="changes its logits"):
        check_head(model, CPU, torch.float32)
