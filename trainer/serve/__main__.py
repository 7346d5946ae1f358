from trainer.cli import run
from trainer.serve import main

if __name__ == "__main__":
    run(main)
