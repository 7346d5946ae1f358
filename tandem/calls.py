"""Train, fine-tune and evaluate."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tandem.environment import Data, Environment, Reward
from tandem.inputs import Inputs, Settings
from tandem.process import Callback, run_command
from tandem.results import Evaluation, Result


def train(
    settings: Settings = (),
    *,
    train_data: Data | None = None,
    val_data: Data | None = None,
    rewards: Reward | Sequence[Reward] = (),
    reward_weights: Sequence[float] | None = None,
    agent: Callable[..., Any] | str | None = None,
    environments: Sequence[Environment] = (),
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train with RL, as `tandem ppo` does.

    `agent` is a function, an environment class or a shell command.
    """
    with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
        inputs = Inputs(Path(folder), settings)
        inputs.add_data(train_data, val_data)
        inputs.add_code(rewards, reward_weights, agent)
        inputs.add_environments(environments)
        return Result.read(**run_command("ppo", inputs.arguments, callbacks))


def sft(
    settings: Settings = (),
    *,
    train_data: Data | None = None,
    val_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Fine-tune on demonstrations, as `tandem sft` does."""
    return _on_given_rows("sft", settings, train_data, val_data, callbacks)


def dpo(
    settings: Settings = (),
    *,
    train_data: Data | None = None,
    val_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Learn from preferences, as `tandem dpo` does."""
    return _on_given_rows("dpo", settings, train_data, val_data, callbacks)


def rm(
    settings: Settings = (),
    *,
    train_data: Data | None = None,
    val_data: Data | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train a reward model, as `tandem rm` does."""
    return _on_given_rows("rm", settings, train_data, val_data, callbacks)


def _on_given_rows(
    command: str,
    settings: Settings,
    train_data: Data | None,
    val_data: Data | None,
    callbacks: Sequence[Callback],
) -> Result:
    with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
        inputs = Inputs(Path(folder), settings)
        inputs.add_data(train_data, val_data)
        return Result.read(**run_command(command, inputs.arguments, callbacks))


def evaluate(
    settings: Settings = (),
    *,
    model: str | Path | None = None,
    val_data: Data | None = None,
    rewards: Reward | Sequence[Reward] = (),
    reward_weights: Sequence[float] | None = None,
    agent: Callable[..., Any] | str | None = None,
    environments: Sequence[Environment] = (),
    out: str | Path | None = None,
) -> Evaluation:
    """Measure a model's accuracy, as `tandem evaluate` does.

    `model` replaces the one that the settings name.
    """
    with tempfile.TemporaryDirectory(prefix="tandem-") as folder:
        inputs = Inputs(Path(folder), settings)
        inputs.add_data(None, val_data)
        inputs.add_code(rewards, reward_weights, agent)
        inputs.add_environments(environments)
        if model:
            inputs.set("actor_rollout_ref.model.path", str(model))
        flags = [f"--out={out}"] if out else []
        return Evaluation.read(**run_command("evaluate", inputs.arguments + flags))
