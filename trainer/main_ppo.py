"""Train with PPO or GRPO: `python -m trainer.main_ppo key=value ...`."""

from config.load import load_config
from trainer.cli import run


def main(arguments: list[str]) -> None:
    config = load_config(arguments)
    # Imported only now, so that a mistake in the launch line is reported before torch has loaded.
    from trainer.launch import launch

    launch(config)


if __name__ == "__main__":
    run(main)
