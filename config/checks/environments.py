"""Check each environment of a run as a run of its own, and then the environments together."""

from collections.abc import Callable, Iterable, Iterator

from config.schema import ROLLOUT, Config
from config.schema.environments import ENVIRONMENTS, split_key


def in_each_environment(config: Config, check: Callable[[Config], Iterable[str]]) -> Iterator[str]:
    """Yield what holds for all environments once, and the rest with its environment's name."""
    found = [(own, list(check(own))) for own in config.by_environment.values()]
    common = [text for text in found[0][1] if all(text in texts for _, texts in found)]
    yield from common
    for own, texts in found:
        yield from (own.membership.about(text) for text in texts if text not in common)


def notes_of_each(config: Config, notes: Callable[[Config], Iterable[str]]) -> Iterator[str]:
    """Yield the notes on each environment, but none on a key of the run that another one uses."""
    if not config.environments:
        yield from notes(config)
        return
    said = ["\n".join(notes(own)) for own in config.by_environment.values()]
    used = {one for one in config.given.values() if any(one not in text for text in said)}

    def notes_on_the_rest(own: Config) -> Iterable[str]:
        given = own.given.items()
        rest = {key: one for key, one in given if split_key(one)[0] or one not in used}
        return notes(own.with_values({"given": rest}))

    yield from in_each_environment(config, notes_on_the_rest)
    for key in ("data.train_files", "data.val_files"):
        is_replaced = [key in own for own in config.environments.values()]
        if config.value(key) and is_replaced and all(is_replaced):
            yield f"The run's {key} is not read. Each environment has its own files."


def conflicts(config: Config) -> Iterator[str]:
    if not config.environments or config.trainer.val_only or config.trainer.replay_episodes:
        return
    if not any(own.trains for own in config.by_environment.values()):
        yield (
            f"No environment trains. Give one {ENVIRONMENTS}.<name>.data.train_files, and a weight "
            "above 0."
        )
    if config.has_several_temperatures and config.distillation.enabled:
        yield (
            f"With distillation.enabled, all environments share {ROLLOUT}.temperature. Set it only "
            "for the run."
        )


def idle_problems(own: Config) -> Iterator[str]:
    if not (own.membership.share.fraction or own.validates or own.trainer.replay_episodes):
        yield "It neither trains nor validates. Give it data.train_files or data.val_files."
