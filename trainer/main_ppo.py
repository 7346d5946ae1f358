"""Train with PPO, GRPO or one of their relatives."""

from trainer.cli import run
from trainer.run.command import train


def main(arguments: list[str]) -> None:
    train("ppo", __doc__, arguments)


if __name__ == "__main__":
    run(main)
