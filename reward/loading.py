"""Import the reward functions that the config names, in whichever form each was written."""

from contextlib import ExitStack
from functools import cache
from types import ModuleType

from config.schema import RewardConfig
from config.user_code import callable_in, import_file, user_imports_first
from reward.function import KEY, RewardFunction, adapt_easyr1_function
from reward.scorers import default_compute_score
from reward.trl_function import TrlFunction, has_trl_signature
from reward.verl_imports import stand_in_for_verl
from reward.weighted import Part, WeightedRewards

Reward = RewardFunction | TrlFunction | WeightedRewards


def load_reward(config: RewardConfig, imports: ExitStack) -> Reward:
    """Return the run's reward function. The user's modules come first until `imports` is closed."""
    custom = config.custom_reward_function
    if not config.is_custom:
        return RewardFunction(
            default_compute_score, custom.reward_kwargs, False, config.use_reward_loop
        )
    stand_in_for_verl()
    # With several functions, no one's number is the accuracy, unless it says so.
    bare_is_acc = config.use_reward_loop and len(config.functions) < 2

    @cache
    def module_of(path: str, key: str) -> ModuleType:
        return import_file(imports.enter_context(user_imports_first(path)), key)

    def load(
        module: ModuleType, name: str, key: str, kwargs: dict[str, object]
    ) -> RewardFunction | TrlFunction:
        function = callable_in(module, name, key)
        if has_trl_signature(function):
            return TrlFunction(function, kwargs, bare_is_acc)
        is_batch = config.reward_manager.name == "batch"
        return RewardFunction(
            adapt_easyr1_function(function, module), kwargs, is_batch, bare_is_acc
        )

    if custom.path:
        return load(
            module_of(custom.path, f"{KEY}.path"), custom.name, f"{KEY}.name", custom.reward_kwargs
        )
    parts: list[Part] = []
    for entry, (field, weight) in zip(config.functions, config.named_weights.items(), strict=True):
        path, _, name = entry.rpartition(":")
        function = load(module_of(path, "reward.functions"), name, "reward.functions", {})
        parts.append(Part(field, function, weight))
    return WeightedRewards(parts)
