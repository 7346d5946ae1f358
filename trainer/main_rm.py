"""Train a reward model on pairs of a chosen and a rejected reply."""

from trainer.cli import run
from trainer.run.command import train


def main(arguments: list[str]) -> None:
    train("rm", __doc__, arguments)


if __name__ == "__main__":
    run(main)
