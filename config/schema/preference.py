"""Settings for learning from preferences: DPO and its relatives, and reward models."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import setting

NOISY_LABELS = 0.1
"""The share of wrong labels that the smoothed and robust losses assume by default."""


@dataclass(frozen=True)
class PreferenceConfig:
    """The `preference` section, which `tandem dpo` and `tandem rm` read."""

    loss: Literal["dpo", "smoothed", "robust", "ipo", "simpo", "orpo", "kto"] = setting("dpo")
    """The loss of tandem dpo."""
    beta: float = setting(0.1, above=0)
    """The loss's beta. Where there is a reference, a larger one keeps the model closer to it."""
    label_smoothing: float | None = setting(None, at_least=0, at_most=0.49)
    """Share of the pairs that are assumed to be the wrong way round; null is 0.1 for smoothed and
    robust, and 0 for dpo."""
    simpo_gamma: float = setting(0.5, at_least=0)
    """Margin by which SimPO wants the chosen side to win."""
    desirable_weight: float = setting(1.0, above=0)
    """KTO's weight for the good rows."""
    undesirable_weight: float = setting(1.0, above=0)
    """KTO's weight for the bad rows."""
    center_rewards_coefficient: float = setting(0.0, at_least=0)
    """Coefficient of the penalty that centres a reward model's scores on 0."""

    @property
    def wrong_share(self) -> float:
        """The label smoothing in effect."""
        if self.label_smoothing is None:
            return 0.0 if self.loss == "dpo" else NOISY_LABELS
        return self.label_smoothing

    @property
    def reads_labels(self) -> bool:
        """Whether the loss takes single rows that are good or bad, and so needs no pairs."""
        return self.loss == "kto"

    @property
    def has_reference(self) -> bool:
        return self.loss not in ("simpo", "orpo")
