"""Check each environment of a run as a run of its own, and then the environments together."""

from collections.abc import Callable, Iterable, Iterator

from config.checks.no_effect import Unused
from config.schema import ROLLOUT, Config
from config.schema.environments import ENVIRONMENTS, key_in


def in_each_environment(config: Config, check: Callable[[Config], Iterable[str]]) -> Iterator[str]:
    """Yield what holds for all environments once, and the rest with its environment's name."""
    found = [(own, list(check(own))) for own in config.by_environment.values()]
    common = [text for text in found[0][1] if all(text in texts for _, texts in found)]
    yield from common
    for own, texts in found:
        yield from (own.membership.about(text) for text in texts if text not in common)


def unused_key_notes(
    config: Config, find_unused: Callable[[Config], Iterable[Unused]]
) -> Iterator[str]:
    """Yield notes on keys without effect, but none on a run's key that some environment uses."""
    found = {name: list(find_unused(own)) for name, own in config.by_environment.items()}
    keys_of_each = [{key for one in unused for key in one.keys} for unused in found.values()]
    unused_by_all = set.intersection(*keys_of_each)

    def notes(own: Config) -> Iterator[str]:
        name = own.membership.name
        for keys, switch in found[name]:
            noted = [
                key for key in keys if key in unused_by_all or key_in(name, key) in config.given
            ]
            if noted:
                yield Unused(noted, switch).note(own)

    yield from in_each_environment(config, notes)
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
