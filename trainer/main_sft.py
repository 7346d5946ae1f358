"""Fine-tune on demonstrations: pairs of prompt and response, or conversations."""

from trainer.cli import run
from trainer.run.command import train


def main(arguments: list[str]) -> None:
    train("sft", __doc__, arguments)


if __name__ == "__main__":
    run(main)
