"""A session's losses. Each is a sum over tokens and rows, so calls add up with no denominators.

The rows' own columns are in the batch's `extras`. The names of the losses and of their options are
Tinker's.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from config.errors import UserError, suggestion
from config.schema import ActorConfig
from rollout.batch import Array, Batch
from rollout.transfer import to_device
from workers.losses.aggregation import Rows, Totals
from workers.losses.centering import centered_score
from workers.losses.objectives import Loss, like, sampler_top
from workers.losses.policy import PolicyInputs, cispo, gspo, ppo_clip
from workers.losses.user_function import UserLoss

LOW, HIGH = "clip_low_threshold", "clip_high_threshold"
AT_SAMPLER_TOP = "log_probs_at_sampler_top"
NUMBERS_BY_TOKEN = ("advantages", "sampler_log_probs", "sequence_ratio_mask")


@dataclass(frozen=True)
class _Tokens:
    """A micro-batch with the model's outputs for it."""

    outputs: Mapping[str, Tensor]
    batch: Batch

    @property
    def log_probs(self) -> Tensor:
        """The log-probs of what is scored, as [tokens, K]."""
        if "targets" in self.batch.extras:
            return self.outputs["listed_log_probs"]
        return self.outputs["log_probs"][:, None]

    @property
    def is_real(self) -> Array:
        """Whether each token is scored, and has more than a dummy for the sampler's log-prob."""
        if "sampler_log_probs" not in self.batch.extras:
            return self.batch.mask
        sampler = self.batch.per_token("sampler_log_probs")
        is_dummy = (self.batch.per_token("advantages") == 0) & ((sampler == 0) | np.isinf(sampler))
        return self.batch.mask & ~is_dummy

    def policy_inputs(self, in_sequence: Array | None = None) -> PolicyInputs:
        """Return the inputs of a policy loss, whose row means are over `in_sequence`."""
        log_probs, batch = self.log_probs[:, 0], self.batch
        old_log_probs = log_probs.detach()
        if "sampler_log_probs" in batch.extras:
            sampler = like(log_probs, batch.per_token("sampler_log_probs"))
            old_log_probs = sampler.where(to_device(self.is_real, sampler.device), old_log_probs)
        averaged = batch if in_sequence is None else batch.with_columns(mask=in_sequence)
        advantages = like(log_probs, batch.per_token("advantages"))
        return PolicyInputs(log_probs, old_log_probs, advantages, Rows(averaged, log_probs.device))


Options = Mapping[str, float]


def _clips(options: Options) -> ActorConfig:
    return ActorConfig(clip_ratio_low=1 - options[LOW], clip_ratio_high=options[HIGH] - 1)


def _cross_entropy(tokens: _Tokens, options: Options) -> Tensor:
    log_probs, batch = tokens.log_probs, tokens.batch
    if "weights" not in batch.extras:
        return -log_probs.sum(-1)
    weights = [
        np.broadcast_to(own[:, None] if own.ndim == 1 else own, (length, log_probs.shape[1]))
        for own, length in zip(batch.extras["weights"], batch.lengths.tolist(), strict=True)
    ]
    return -(like(log_probs, np.concatenate(weights).astype(np.float32)) * log_probs).sum(-1)


def _importance_sampling(tokens: _Tokens, options: Options) -> Tensor:
    inputs = tokens.policy_inputs()
    return -inputs.advantages * inputs.log_ratio.exp()


def _ppo(tokens: _Tokens, options: Options) -> Tensor:
    return ppo_clip(tokens.policy_inputs(), _clips(options))[0]


def _cispo(tokens: _Tokens, options: Options) -> Tensor:
    return cispo(tokens.policy_inputs(), _clips(options))[0]


def _gspo(tokens: _Tokens, options: Options) -> Tensor:
    in_sequence = tokens.is_real
    if "sequence_ratio_mask" in tokens.batch.extras:
        in_sequence = in_sequence & (tokens.batch.per_token("sequence_ratio_mask") != 0)
    return gspo(tokens.policy_inputs(in_sequence), _clips(options))[0]


def _dro(tokens: _Tokens, options: Options) -> Tensor:
    inputs = tokens.policy_inputs()
    penalty = options["beta"] / 2 * (inputs.log_probs - inputs.old_log_probs).square()
    return penalty - inputs.advantages * inputs.log_probs


def _score_centering(tokens: _Tokens, options: Options) -> Tensor:
    inputs, top = tokens.policy_inputs(), sampler_top(tokens.outputs, tokens.batch)
    score, _ = centered_score(
        inputs.log_probs, inputs.old_log_probs, top, options[LOW], options[HIGH]
    )
    return -inputs.advantages * score


@dataclass(frozen=True)
class _Formula:
    """A loss for each token, with its options' defaults and the columns that it must have."""

    per_token: Callable[[_Tokens, Options], Tensor]
    defaults: Options
    columns: tuple[str, ...] = ("advantages",)


_FORMULAS = {
    "cross_entropy": _Formula(_cross_entropy, {}, ()),
    "importance_sampling": _Formula(_importance_sampling, {}),
    "ppo": _Formula(_ppo, {LOW: 0.8, HIGH: 1.2}),
    "cispo": _Formula(_cispo, {LOW: 0, HIGH: 4}),
    "dro": _Formula(_dro, {"beta": 0.05}),
    "gspo": _Formula(_gspo, {LOW: 1 - 3e-4, HIGH: 1 + 4e-4}),
    "score_centering": _Formula(
        _score_centering,
        {LOW: 0.5, HIGH: 5},
        ("advantages", "sampler_log_probs", "sampler_top_ids", "sampler_top_log_probs"),
    ),
}
LOSS_NAMES = tuple(_FORMULAS)


@dataclass(frozen=True)
class NamedLoss:
    """One of the built-in losses, with its options."""

    name: str
    options: Options

    @property
    def reads(self) -> tuple[str, ...]:
        """The model's outputs that it needs, beside the log-probs of what is scored."""
        return (AT_SAMPLER_TOP,) if self.name == "score_centering" else ()

    def total(self, outputs: Mapping[str, Tensor], batch: Batch) -> Tensor:
        per_token = _FORMULAS[self.name].per_token(_Tokens(outputs, batch), self.options)
        return per_token.where(to_device(batch.mask, per_token.device), 0).sum()

    def __call__(self, outputs: dict[str, Tensor], batch: Batch, totals: Totals) -> Loss:
        value = self.total(outputs, batch)
        return Loss(value, {"loss": value})


SummedLoss = NamedLoss | UserLoss


def summed_loss(
    loss: str | Callable[..., Any], options: Mapping[str, Any], batch: Batch
) -> SummedLoss:
    """Return the loss of this name or function, after checking that it can run on the batch."""
    if callable(loss):
        return UserLoss.of(loss, options, batch)
    if not isinstance(loss, str) or loss not in _FORMULAS:
        raise UserError(
            f"There is no loss {loss!r}.{suggestion(str(loss), LOSS_NAMES)} Pass a function, or "
            f"one of: {', '.join(LOSS_NAMES)}."
        )
    formula = _FORMULAS[loss]
    if missing := [name for name in formula.columns if name not in batch.extras]:
        raise UserError(*(_missing_column(loss, name, batch) for name in missing))
    if loss == "cross_entropy":
        _check_weights(batch)
    else:
        _check_policy_columns(loss, batch)
    return NamedLoss(loss, _checked_options(loss, options))


def _missing_column(loss: str, name: str, batch: Batch) -> str:
    cure = f"Give each row one.{suggestion(name, batch.extras)}"
    if name.startswith("sampler_top"):
        cure = "Sample with top_log_probs=8, and make each row with Sample.row."
    return f"The loss {loss} needs the column {name}, which the rows lack. {cure}"


def _checked_options(loss: str, given: Mapping[str, Any]) -> Options:
    defaults = _FORMULAS[loss].defaults
    for name, value in given.items():
        if name not in defaults:
            cure = f"It has: {', '.join(defaults)}." if defaults else "It takes none."
            raise UserError(f"The loss {loss} has no option {name}. {cure}")
        is_number = isinstance(value, Real) and (name == HIGH or math.isfinite(value))
        if not (is_number and float(value) >= 0):
            raise UserError(f"The option {name} of {loss} is {value!r}. Give a number, 0 or more.")
    options = {name: float(value) for name, value in {**defaults, **given}.items()}
    if LOW in options and not options[LOW] <= 1 <= options[HIGH]:
        raise UserError(
            f"{LOW} and {HIGH} of {loss} are {options[LOW]:g} and {options[HIGH]:g}. They bound "
            "the ratio itself, so choose them on either side of 1, such as 0.8 and 1.2."
        )
    return options


def _check_weights(batch: Batch) -> None:
    if "weights" not in batch.extras:
        # With the default weights, a column that was meant to weigh the tokens would do nothing.
        for name in batch.extras:
            if name == "advantages" or suggestion(name, ["weights"]):
                raise UserError(
                    f"cross_entropy does not read the column {name}. Name it weights, or pass "
                    "weights=1 beside it."
                )
        return
    width = 1 if batch.listed_ids is None else batch.listed_ids.shape[1]
    for row, weights in enumerate(batch.extras["weights"]):
        if weights.ndim == 2 and weights.shape[1] != width:
            raise UserError(
                f"Row {row}: weights has {weights.shape[1]} numbers for each token, where "
                f"{width} token(s) are scored. Give it the shape of targets."
            )
        if np.isinf(weights).any():
            raise UserError(f"Row {row}: weights is infinite. Give it finite numbers.")


def _check_policy_columns(loss: str, batch: Batch) -> None:
    if batch.listed_ids is not None and (loss == "score_centering" or batch.listed_ids[0].size > 1):
        raise UserError(
            f"The loss {loss} scores the one token that was sampled at each position. Leave out "
            "the column targets, or use cross_entropy."
        )
    for name in NUMBERS_BY_TOKEN:
        for row, values in enumerate(batch.extras.get(name, ())):
            if values.ndim > 1:
                raise UserError(
                    f"Row {row}: {name} has the shape {values.shape}. Give one number, or one for "
                    "each token."
                )
    is_real = _Tokens({}, batch).is_real
    for name in filter(batch.extras.__contains__, NUMBERS_BY_TOKEN):
        is_infinite = np.isinf(batch.per_token(name)) & (is_real | (name == "advantages"))
        if (counts := batch.row_sums(is_infinite)).any():
            raise UserError(
                f"Row {counts.nonzero()[0][0]}: {name} is infinite. Give it finite numbers."
            )
