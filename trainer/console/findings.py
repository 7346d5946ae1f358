"""Report what checks have found: as messages and errors in a launch, or as the doctor's table."""

import dataclasses
import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Iterator

from config.errors import RunError, UserError, indented, printable, raise_problems
from config.findings import Finding
from config.log import log
from config.secrets import redacted


def run_check(check: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    """Yield the findings of a generator.

    If it raises `UserError` or `RunError`, yield that as a failed finding.
    """
    try:
        yield from findings
    except (UserError, RunError) as error:
        yield from failures_of(check, error)


def failures_of(check: str, error: UserError | RunError) -> list[Finding]:
    problems = error.problems if isinstance(error, UserError) else [str(error)]
    return [Finding(check, "fail", problem) for problem in problems]


def report_findings(findings: Iterable[Finding], shown: tuple[str, ...] = ()) -> None:
    """Log the warnings and all findings of the `shown` checks, and then raise all failures."""
    failures = []
    for finding in findings:
        if finding.status == "fail":
            failures.append(finding.text)
        elif finding.status == "warn":
            log.warning("warning: %s", finding.text)
        elif finding.check in shown:
            log.info("%s", indented(finding.text))
    raise_problems(failures)


def print_findings(findings: Iterable[Finding], as_json: bool) -> None:
    """Print each finding as it arrives, or all of them as JSON at the end.

    Raise if any check has failed.
    """
    rows = []
    for finding in findings:
        rows.append(finding)
        if not as_json:
            print(_format_row(finding), flush=True)
    failed = sum(finding.status == "fail" for finding in rows)
    if as_json:
        findings_as_json = [dataclasses.asdict(row) | {"text": redacted(row.text)} for row in rows]
        print(json.dumps({"ok": not failed, "findings": findings_as_json}, indent=2))
    if failed:
        raise UserError(f"{failed} check(s) failed.")


def _format_row(finding: Finding) -> str:
    prefix = f"{finding.status:4}  {finding.check:13}  "
    lines = printable(finding.text).splitlines()
    if sys.stdout.isatty():
        width = max(shutil.get_terminal_size().columns - len(prefix), 40)
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [part for line in lines for part in wrapper.wrap(line)]
    return prefix + f"\n{' ' * len(prefix)}".join(lines)
