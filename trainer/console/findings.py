"""Findings as a launch heeds them, and as the doctor shows them."""

import dataclasses
import json
import logging
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator

from config.errors import RunError, UserError, printable, raise_problems
from config.findings import Finding

log = logging.getLogger("tandem")


def attempt(check: str, findings: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    """A check that raises has failed."""
    try:
        yield from findings()
    except UserError as error:
        yield from (Finding(check, "fail", problem) for problem in error.problems)
    except RunError as error:
        yield Finding(check, "fail", str(error))


def report_findings(findings: Iterable[Finding], shown: tuple[str, ...] = ()) -> None:
    """Logs the warnings and what the `shown` checks found, and then raises all failures together."""
    failures = []
    for finding in findings:
        if finding.status == "fail":
            failures.append(finding.text)
        elif finding.status == "warn":
            log.warning("warning: %s", finding.text)
        elif finding.check in shown:
            log.info("%s", finding.text)
    raise_problems(failures)


def show(findings: Iterable[Finding], as_json: bool) -> None:
    """Prints each row as it comes. Raises if any has failed."""
    rows = []
    for finding in findings:
        rows.append(finding)
        if not as_json:
            print(_row(finding), flush=True)
    failed = sum(finding.status == "fail" for finding in rows)
    if as_json:
        print(json.dumps({"ok": not failed, "findings": list(map(dataclasses.asdict, rows))}, indent=2))
    if failed:
        raise UserError(f"{failed} check(s) failed.")


def _row(finding: Finding) -> str:
    start = f"{finding.status:4}  {finding.check:13}  "
    lines = printable(finding.text).splitlines()
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - len(start), 40)
        lines = [
            part
            for line in lines
            for part in textwrap.wrap(line, width, break_long_words=False, break_on_hyphens=False)
        ]
    return start + f"\n{' ' * len(start)}".join(lines)
