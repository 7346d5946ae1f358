"""Write one HTML file that shows runs: curves, time, warnings and sampled responses.

It works offline.
"""

import argparse
from pathlib import Path

from config.errors import UserError
from trainer.cli import run
from trainer.monitoring.history import History
from trainer.monitoring.page.render import render_page
from trainer.storage.atomic import write_atomically
from trainer.storage.run_folder import RECORD


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.report", description=__doc__)
    parser.add_argument(
        "runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or that of a sweep"
    )
    parser.add_argument(
        "--out",
        type=Path,
        help="the file to write; by default report.html in the first run's folder",
    )
    options = parser.parse_args(arguments)
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in options.runs))
    runs = dict.fromkeys(run for folder in folders for run in _runs_in(folder))
    page = render_page(list(map(History.of, runs)))
    out = (options.out or folders[0]).expanduser().absolute()
    if out.is_dir():
        out /= "report.html"
    elif out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: {out} is neither a folder nor named .html. Name one of those.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page)
    except OSError as error:
        raise UserError(
            f"{out} cannot be written ({error.strerror}). Name another file with --out."
        ) from None
    print(f"The report is in {out}")


def _runs_in(folder: Path) -> list[Path]:
    """Return the runs of a sweep, which are its subfolders, or else the folder itself."""
    jobs = [record.parent for record in folder.glob(f"*/{RECORD}")]
    is_sweep = jobs and not (folder / RECORD).exists()
    return sorted(jobs, key=lambda job: job.name.zfill(9)) if is_sweep else [folder]


if __name__ == "__main__":
    run(main)
