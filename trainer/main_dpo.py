"""Learn from preferences with DPO, IPO, SimPO, ORPO or KTO."""

from trainer.cli import run
from trainer.run.command import train


def main(arguments: list[str]) -> None:
    train("dpo", __doc__, arguments)


if __name__ == "__main__":
    run(main)
