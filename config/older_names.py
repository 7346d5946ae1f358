"""The one table of other names for settings."""

# A name also stands for every key below it.
OLDER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "critic.model.fsdp_config": "critic.fsdp",
}


def current_name(key: str) -> str:
    for older, current in OLDER_NAMES.items():
        if key == older or key.startswith(f"{older}."):
            return current + key.removeprefix(older)
    return key
