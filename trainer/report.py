"""Show runs and evaluations: their curves, their episodes and what differs between them.

It writes one HTML file that works offline, or serves a page that follows the runs as they go on.
"""

import argparse
from contextlib import suppress
from pathlib import Path

from config.errors import UserError
from trainer.cli import run
from trainer.monitoring.comparison.compare import Comparison
from trainer.reporting.contents import Contents
from trainer.reporting.following import Follower
from trainer.reporting.page import render_page
from trainer.reporting.server import ReportServer
from trainer.storage.atomic import write_atomically


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m trainer.report", description=__doc__)
    parser.add_argument(
        "runs",
        type=Path,
        nargs="+",
        metavar="RUN",
        help="the folder of a run, a sweep or an evaluation",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--out",
        type=Path,
        help="the file to write; by default report.html in the first run's folder",
    )
    output.add_argument(
        "--serve", action="store_true", help="write no file, and serve the page on 127.0.0.1"
    )
    parser.add_argument("--port", type=int, help="the port of --serve; by default a free one")
    options = parser.parse_args(arguments)
    if options.port is not None and not options.serve:
        raise UserError("--port: only a served report has a port. Add --serve.")
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in options.runs))
    if options.serve:
        _serve(folders, options.port or 0)
    else:
        _write(folders, (options.out or folders[0]).expanduser().absolute())


def _serve(folders: list[Path], port: int) -> None:
    with ReportServer(Follower(folders), port) as server, suppress(KeyboardInterrupt):
        forward = f"{server.server_port}:127.0.0.1:{server.server_port}"
        print(f"The report is at {server.url}")
        print(f"From another machine, first run: ssh -L {forward} HOST")
        print("Whoever has this URL can read the runs. Press Ctrl-C to stop.", flush=True)
        server.serve_forever()


def _write(folders: list[Path], out: Path) -> None:
    comparison = Comparison.of(folders)
    if out.is_dir():
        out /= "report.html"
    elif out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out: {out} is neither a folder nor named .html. Name one of those.")
    page = render_page(Contents(comparison))
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(out, page)
    except OSError as error:
        raise UserError(
            f"{out} cannot be written ({error.strerror}). Name another file with --out."
        ) from None
    print(*comparison.headlines(), f"The report is in {out}", sep="\n")


if __name__ == "__main__":
    run(main)
