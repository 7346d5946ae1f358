"""Check the settings of a session."""

from collections.abc import Iterator

from config.checks.conflicts import worker_conflicts
from config.schema import Config


def session_problems(config: Config) -> Iterator[str]:
    """Yield each reason why a session cannot start with these settings."""
    if not config.model.path:
        yield "model.path is not set. Name a model on the hub, or its folder."
    yield from worker_conflicts(config)
    rank, most = config.model.lora_rank, config.session.max_rank
    if most and rank > most:
        yield f"model.lora_rank is {rank}, above the {most} of session.max_rank. Raise that."
    given = [spelling for key, spelling in config.given.items() if key.startswith("session.")]
    if given and not config.model.uses_lora:
        yield f"{given[0]} is a limit on adapters. Set model.lora_rank, or remove it."
