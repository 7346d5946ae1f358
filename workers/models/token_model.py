"""Models that map a packed micro-batch to named outputs, with one number per response token."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GenericForSequenceClassification

from rollout.models.vision import run_backbone
from workers.attention.delta_net import DeltaKernel
from workers.attention.kernels import PACKED_ATTENTION, Kernel
from workers.attention.ulysses import gather_targets
from workers.batching.packing import PackedSequence
from workers.experts.routing import Routing
from workers.models.distillation_head import TeacherOutputs
from workers.models.head import LogitTransform, token_log_probs
from workers.runtime.compilation import Compiler

Outputs = dict[str, Tensor]
"""A model's outputs by name. Each has one fp32 value per response token, in the order of the
rows, or one for each of several tokens at that position."""


class TokenModel(nn.Module):
    """The root of a model's FSDP tree.

    The head's weight is gathered only within `FORWARD_METHODS` and `forward`.
    """

    FORWARD_METHODS: tuple[str, ...] = ("hidden_states",)

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.kernel: Kernel | None = None
        self.delta_kernel: DeltaKernel | None = None
        self.compiler: Compiler | None = None
        self.routing: Routing | None = None
        self._stock_attention = network.config._attn_implementation

    def use_kernel(self, kernel: Kernel | None) -> None:
        """Choose the packed attention kernel.

        With None, stock attention runs, and a micro-batch must be one row.
        """
        self.kernel = kernel
        text_config = self.network.base_model.config.get_text_config()
        text_config._attn_implementation = PACKED_ATTENTION if kernel else self._stock_attention

    def hidden_states(self, packed: PackedSequence) -> Tensor:
        """Return the last hidden state before each trained token."""
        return gather_targets(self._run_backbone(packed), packed)

    def _run_backbone(self, packed: PackedSequence) -> Tensor:
        if self.compiler:
            self.compiler.begin_micro_batch(packed.input_ids.shape[1])
        if self.routing:
            self.routing.begin_micro_batch(packed.routed_experts)
        output = run_backbone(self.network, packed.image_inputs, **self._inputs(packed))
        return packed.at_predictors(output.last_hidden_state.squeeze(0))

    def _inputs(self, packed: PackedSequence) -> dict[str, Any]:
        inputs = {"input_ids": packed.input_ids, "use_cache": False}
        if self.kernel or packed.image_inputs:
            inputs["position_ids"] = packed.position_ids
        if self.kernel:
            inputs |= {"segments": packed.segments, "kernel": self.kernel}
            inputs |= {"delta_kernel": self.delta_kernel} if self.delta_kernel else {}
        return inputs


class PolicyModel(TokenModel):
    """A language model that gives `log_probs`, `entropy` and, with a teacher's, `divergence`.

    With `top_k` it also gives `top_log_probs` and `top_ids`. For a micro-batch that lists further
    tokens it gives `listed_log_probs`, which are over the whole vocabulary, at a temperature of 1
    unless the row has its own. For one with the engine's likeliest tokens it gives
    `log_probs_at_sampler_top`, which follow the distribution as sampled, like `log_probs`.
    """

    FORWARD_METHODS = ("hidden_states", "stock_log_probs")

    def __init__(self, network: Any, temperature: float, top_k: int = 0) -> None:
        super().__init__(network)
        self.transform = LogitTransform.of(network.config, temperature)
        self.top_k = top_k

    def forward(self, packed: PackedSequence, teacher: TeacherOutputs | None = None) -> Outputs:
        hidden, head = self._run_backbone(packed), self.network.get_output_embeddings()
        if teacher:
            log_probs, entropy, divergence = teacher.compare(
                self._tempered(hidden, packed), head, packed, self.transform, self.compiler
            )
            return _by_row(packed, log_probs=log_probs, entropy=entropy, divergence=divergence)
        run_head = partial(
            token_log_probs, hidden, head, compiler=self.compiler, temperatures=packed.temperatures
        )
        targets, listed, sampler_top = packed.targets, packed.listed_ids, packed.sampler_top_ids
        if sampler_top is not None:
            targets = torch.cat([targets[:, None], sampler_top], dim=1)
        as_sampled = partial(run_head, targets, self.transform, sets=packed.kept_sets)
        if listed is None:
            log_probs, entropy, *top = as_sampled(top_k=self.top_k)
            further = dict(zip(("top_log_probs", "top_ids"), top, strict=False))
        elif self.transform.temperature == 1:
            log_probs, entropy, at_listed, _ = as_sampled(listed=listed)
            further = {"listed_log_probs": at_listed}
        else:
            log_probs, entropy = as_sampled()
            plain = replace(self.transform, temperature=1.0)
            further = {"listed_log_probs": run_head(listed, plain)[0]}
        if sampler_top is not None:
            log_probs, further["log_probs_at_sampler_top"] = log_probs[:, 0], log_probs[:, 1:]
        return _by_row(packed, log_probs=log_probs, entropy=entropy, **further)

    def hidden_states(self, packed: PackedSequence) -> Tensor:
        return gather_targets(self._tempered(self._run_backbone(packed), packed), packed)

    def _tempered(self, hidden: Tensor, packed: PackedSequence) -> Tensor:
        """Apply each row's own temperature for the distillation head, which knows only one."""
        if packed.temperatures is None:
            return hidden
        # A head without a bias or a soft cap is linear, so this scales each target's logits.
        factors = self.transform.temperature / packed.temperatures
        return (hidden * factors[:, None]).to(hidden.dtype)

    def stock_log_probs(self, packed: PackedSequence) -> Tensor:
        """Return the log-probs of the model's own head, for the start-up probe to compare with."""
        logits = packed.at_predictors(self.network(**self._inputs(packed)).logits[0])
        log_probs = (logits.float() / self.transform.temperature).log_softmax(-1)
        return packed.unpack(log_probs.gather(-1, packed.targets[:, None])[:, 0])


class ValueModel(TokenModel):
    """A model whose output `values` is the value of the state before each token.

    Its head is a `score` layer.
    """

    def forward(self, packed: PackedSequence) -> Outputs:
        hidden = self._run_backbone(packed)
        bias = 0 if self.network.score.bias is None else self.network.score.bias.float()
        return _by_row(packed, values=hidden.float() @ self.network.score.weight[0].float() + bias)


class RewardModel(ValueModel):
    """A sequence classifier.

    Each row ends in one trained token, whose value is the score of all before it.
    """

    def forward(self, packed: PackedSequence) -> Outputs:
        if self.kernel or isinstance(self.network, GenericForSequenceClassification):
            return super().forward(packed)
        if self.compiler:
            self.compiler.begin_micro_batch(packed.input_ids.shape[1])
        score = self.network(input_ids=packed.input_ids).logits[0].float()
        return {"values": packed.unpack(score.expand(len(packed.targets)))}


def _by_row(packed: PackedSequence, **outputs: Tensor) -> Outputs:
    """Gather the outputs of the sequence-parallel ranks, and put them in the order of the rows."""
    return {name: packed.unpack(gather_targets(output, packed)) for name, output in outputs.items()}
