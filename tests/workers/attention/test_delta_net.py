"""The kernels of the gated delta rule, against its definition, one token at a time."""

import importlib.machinery
import itertools
import sys
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from tests.support.simulated_cuda import simulated_cuda
from workers.attention.choice import choose_delta_kernel
from workers.attention.delta_net import fla_delta_kernel, torch_delta_kernel


def by_definition(inputs, offsets, states):
    query, key, value, decay, beta = (tensor.float() for tensor in inputs)
    query, key = normalize(query, dim=-1) * query.shape[-1] ** -0.5, normalize(key, dim=-1)
    outputs, finals = [], []
    for number, span in enumerate(itertools.pairwise(offsets)):
        state = (
            value.new_zeros(*key.shape[1:], value.shape[-1]) if states is None else states[number]
        )
        for t in range(*span):
            state = state * decay[t].exp()[:, None, None]
            error = value[t] - torch.einsum("hk,hkv->hv", key[t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[t], key[t], error)
            outputs.append(torch.einsum("hk,hkv->hv", query[t], state))
        finals.append(state)
    return torch.stack(outputs).to(inputs[0].dtype), torch.stack(finals)


@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 2, 63, 64, 65, 130]), min_size=1, max_size=4), st.booleans())
def test_segments_of_any_lengths(lengths, has_states):
    torch.manual_seed(0)
    tokens = sum(lengths)
    inputs = [*torch.randn(3, tokens, 2, 8), -0.1 * torch.rand(tokens, 2), torch.rand(tokens, 2)]
    states = torch.randn(len(lengths), 2, 8, 8) if has_states else None
    expected = by_definition(inputs, [0, *itertools.accumulate(lengths)], states)
    torch.testing.assert_close(
        torch_delta_kernel(inputs, lengths, states), expected, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("fault", [None, "leaks", "drops the state's gradient"])
def test_flash_linear_attention_is_used_only_if_it_passes_the_probe(monkeypatch, messages, fault):
    def chunk_gated_delta_rule(*inputs, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
        assert options == {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
        assert cu_seqlens.is_cuda
        inputs, offsets = [tensor[0] for tensor in inputs], cu_seqlens_cpu.tolist()
        output, states = by_definition(inputs, offsets, initial_state)
        if fault == "leaks":
            output, _ = by_definition(inputs, offsets[:: len(offsets) - 1], initial_state)
        return output[None], states.detach() if fault else states

    module = types.SimpleNamespace(chunk_gated_delta_rule=chunk_gated_delta_rule)
    with simulated_cuda():
        cuda = torch.device("cuda", 0)
        assert choose_delta_kernel(cuda, torch.bfloat16, 8, 8) is torch_delta_kernel
        assert "slow without the package flash-linear-attention" in messages.text
        monkeypatch.setitem(
            sys.modules,
            "fla",
            types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec("fla", None)),
        )
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)
        assert choose_delta_kernel(cuda, torch.bfloat16, 8, 8) is (
            torch_delta_kernel if fault else fla_delta_kernel
        )
    assert ("is off by" in messages.text) == bool(fault)
