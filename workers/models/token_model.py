"""A transformers model that maps a packed micro-batch to one number per response token."""

from typing import Any

from torch import Tensor, nn

from rollout.models.vision import run_backbone
from workers.attention.kernels import PACKED_ATTENTION, Kernel
from workers.attention.ulysses import joined
from workers.batching.packing import Packed
from workers.models.head import LogitTransform, token_log_probs
from workers.runtime.compilation import Compiler


class TokenModel(nn.Module):
    """The root of the FSDP tree: the head's weight is whole only within this module's forward pass."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.kernel: Kernel | None = None
        self.compiler: Compiler | None = None
        self._own_attention = network.config._attn_implementation

    def use_kernel(self, kernel: Kernel | None) -> None:
        """With None, the model's own attention runs, and a micro-batch must be a single row."""
        self.kernel = kernel
        self.network.base_model.config.get_text_config()._attn_implementation = (
            PACKED_ATTENTION if kernel else self._own_attention
        )

    def use_compiler(self, compiler: Compiler) -> None:
        self.compiler = compiler
        compiler.attach(self.network)
        self.register_forward_pre_hook(lambda _, args: compiler.begin_micro_batch(args[0].input_ids.shape[1]))

    def forward(self, packed: Packed, **options: Any) -> tuple[Tensor, ...]:
        """Columns with one fp32 value per response token, in row order."""
        output = run_backbone(self.network, packed.image_inputs, **self.inputs(packed))
        hidden = packed.at_predictors(output.last_hidden_state.squeeze(0))
        if options.get("hidden_states"):
            return (joined(hidden, packed),)
        return tuple(packed.unpack(joined(column, packed)) for column in self.head(hidden, packed, **options))

    def inputs(self, packed: Packed) -> dict[str, Any]:
        inputs = {"input_ids": packed.input_ids, "use_cache": False}
        if self.kernel or packed.image_inputs:
            inputs["position_ids"] = packed.position_ids
        if self.kernel:
            inputs |= {"segments": packed.segments, "kernel": self.kernel}
        return inputs

    def head(self, hidden: Tensor, packed: Packed, **options: Any) -> tuple[Tensor, ...]:
        raise NotImplementedError


class PolicyModel(TokenModel):
    """Gives log-probs and entropy and, given a teacher's lesson, the divergence from it."""

    def __init__(self, network: Any, temperature: float) -> None:
        super().__init__(network)
        self.transform = LogitTransform.of(network.config, temperature)

    def head(self, hidden: Tensor, packed: Packed, **options: Any) -> tuple[Tensor, ...]:
        if options.get("own_head"):  # For the start-up probe to compare with.
            logits = packed.at_predictors(self.network(**self.inputs(packed)).logits[0])
            log_probs = (logits.float() / self.transform.temperature).log_softmax(-1)
            return (log_probs.gather(-1, packed.targets[:, None])[:, 0],)
        head = self.network.get_output_embeddings()
        if lesson := options.get("lesson"):
            return lesson.compare(hidden, head, packed, self.transform, self.compiler)
        return token_log_probs(hidden, head, packed.targets, self.transform, compiler=self.compiler)


class ValueModel(TokenModel):
    """Gives the value of the state before each token. The network has a `score` layer of one output."""

    def head(self, hidden: Tensor, packed: Packed, **options: Any) -> tuple[Tensor, ...]:
        score = self.network.score
        values = hidden.float() @ score.weight[0].float() + (0 if score.bias is None else score.bias.float())
        return (values,)


class RewardModel(ValueModel):
    """A sequence classifier. Each row ends in one trained token, which gets the score of all that came before it."""

    def forward(self, packed: Packed, **options: Any) -> tuple[Tensor, ...]:
        if self.kernel or options:
            return super().forward(packed, **options)
        score = self.network(input_ids=packed.input_ids).logits[0].float()
        return (packed.unpack(score.expand(len(packed.targets))),)
