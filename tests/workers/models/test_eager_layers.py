"""Layers with their own backward pass, and attention to a shared context, against autograd."""

import copy

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import architecture
from workers.attention.kernels import Scores, sdpa_kernel
from workers.attention.shared_context import SharedContextAttention
from workers.batching.packing import Segments
from workers.models.eager_layers import use_eager_layers


def stock_and_replaced(family, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = architecture(family, pad_token_id=3, **changes)
    stock = tf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in stock.parameters():  # A norm's ones and a bias's zeros would hide mistakes.
        parameter.data += 0.1 * torch.randn_like(parameter)
    replaced = copy.deepcopy(stock)
    use_eager_layers(replaced)
    return stock, replaced


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 0.08)])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma2"])
def test_the_gradient_of_several_micro_batches_is_that_of_stock_layers(family, dtype, tolerance):
    stock, replaced = stock_and_replaced(family, dtype)
    for ids in torch.randint(8, (3, 1, 24)):  # They repeat, and the padding id is among them.
        for model in (stock, replaced):
            model(ids, labels=ids).loss.backward()
    for (name, expected), actual in zip(
        stock.named_parameters(), replaced.parameters(), strict=True
    ):
        assert (actual.grad - expected.grad).norm() <= tolerance * expected.grad.norm(), name


def test_only_layers_with_llamas_code_are_replaced():
    def replaced_kinds(family, **changes):
        modules = stock_and_replaced(family, **changes)[1].modules()
        return {type(module).__name__ for module in modules if "forward" in vars(module)} - {
            "Linear",
            "Embedding",
        }

    assert replaced_kinds("qwen3") == {"Qwen3RMSNorm", "Qwen3MLP", "Qwen3Attention"}
    assert replaced_kinds("llama", hidden_act="gelu") == {"LlamaRMSNorm", "LlamaAttention"}
    assert replaced_kinds("gemma2") == {"Gemma2Attention"}  # Its norm adds 1 to the weight.


def test_less_is_saved_for_the_backward_pass():
    def saved_bytes(model):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            output = model.model(torch.randint(8, (1, 60)))
        assert output.last_hidden_state.requires_grad
        return sum(
            size
            for start, size in sizes.items()
            if start not in {p.data_ptr() for p in model.parameters()}
        )

    stock, replaced = stock_and_replaced("llama")
    assert saved_bytes(replaced) < 0.75 * saved_bytes(stock)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(0, 5), st.sampled_from([0, 0.5, 1])),
        min_size=1,
        max_size=7,
    )
)
def test_attention_to_a_shared_context_equals_attention_to_copies_of_it(tree):
    keys, tokens = [], 0
    for length, parent, fraction in tree:
        context = keys[parent % len(keys)] if keys else np.arange(0)
        keys.append(
            np.concatenate(
                [context[: int(fraction * len(context))], np.arange(tokens, tokens + length)]
            )
        )
        tokens += length
    segments = Segments([length for length, *_ in tree], keys, torch.device("cpu"))
    torch.manual_seed(0)
    query, key, value = inputs = [
        torch.randn(tokens, heads, 16, requires_grad=True) for heads in (6, 2, 2)
    ]
    expected = sdpa_kernel(
        query, key[segments.key_index], value[segments.key_index], segments, Scores(0.7)
    )
    actual, upstream = SharedContextAttention.apply(*inputs, segments, 0.7), torch.randn_like(query)
    results = [
        (output, *torch.autograd.grad(output, inputs, upstream)) for output in (actual, expected)
    ]
    torch.testing.assert_close(*results, atol=5e-5, rtol=1e-4)
