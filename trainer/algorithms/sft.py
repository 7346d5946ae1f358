"""SFT's parts of the loop: episodes come from a file, and the loss is their negative log-likelihood."""

from config.schema import Config
from rollout.batch import Batch
from trainer.cluster.workers import Workers
from trainer.console.bars import bar
from trainer.data.demonstrations import DemonstrationSet
from trainer.data.order import PromptOrder
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.checkpoint import Backlog
from workers.optim.optimizer import learning_rate

TOTAL_TOKENS = "train/total_tokens(B)"


class FileSource:
    backlog = Backlog()

    def __init__(self, examples: DemonstrationSet, order: PromptOrder, size: int, last_metrics: Metrics) -> None:
        self.order = order
        self.prompts = examples
        self._size = size
        self._billions = last_metrics.get(TOTAL_TOKENS, 0.0)

    def next(self, meter: Meter) -> Batch:
        meter["training/epoch"] = self.order.epoch
        return self.prompts.batch(list(self.order.take(self._size).values()))

    def report(self, episodes: Batch, meter: Meter) -> None:
        tokens = int(episodes.lengths.sum() + episodes.prompt_lengths.sum())
        self._billions += tokens / 1e9
        meter |= {
            "train/global_tokens": tokens,
            "train/trained_tokens": episodes.mask.sum(),
            TOTAL_TOKENS: self._billions,
        }


class Imitation:
    kl_coefficient = None

    def __init__(self, config: Config, workers: Workers, total_steps: int) -> None:
        self._optim = config.actor.optim
        self._workers = workers
        self._total_steps = total_steps

    def learn(self, batch: Batch, step: int, meter: Meter) -> Batch:
        rate = learning_rate(self._optim, step, self._total_steps)
        self._workers.stop.check()
        with meter.time("update_actor"):
            metrics = self._workers.imitate(batch, rate)
        meter |= {f"train/{name}": metrics.pop(f"actor/{name}") for name in ("loss", "lr", "grad_norm")} | metrics
        meter |= {
            "train/lr(1e-3)": rate * 1e3,
            "train/time(s)": meter["timing_s/update_actor"],
            "train/mfu": metrics["perf/mfu/actor"],
        }
        return batch


class LossValidator:
    def __init__(self, examples: DemonstrationSet, workers: Workers, size: int) -> None:
        self._examples = examples
        self._workers = workers
        self._size = size

    def run(self, step: int) -> Metrics:
        """The mean over all trained tokens."""
        loss = tokens = 0.0
        with bar("validation", recurs=True) as show:
            for start in range(0, len(self._examples), self._size):
                self._workers.stop.check()
                show(start / len(self._examples))
                batch = self._examples.batch(list(range(len(self._examples))[start : start + self._size]))
                if (trainable := batch.trainable).any():
                    loss -= self._workers.add_old_log_probs(batch.where(trainable)).old_log_probs.sum(dtype=float)
                    tokens += batch.mask.sum()
        return {"val/loss": loss / tokens} if tokens else {}
