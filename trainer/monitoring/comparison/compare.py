"""Read the folders that a report is about, name them, and say how they differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from config.errors import one_line
from config.secrets import KnownSecrets
from trainer.monitoring.comparison.differences import Differences, resumes_of
from trainer.monitoring.comparison.evaluations import Evaluation
from trainer.monitoring.comparison.names import Curves, folder_names, named, named_curves
from trainer.monitoring.comparison.paired import MOST_SHOWN, PairedComparison, SourceComparison
from trainer.monitoring.comparison.subject import Subject
from trainer.monitoring.history import History
from trainer.storage.evaluation_folder import is_evaluation
from trainer.storage.run_folder import RECORD

BAND = (
    "Runs that differ only in their seed are one curve. Its line is their mean, and its band goes "
    "from the lowest run to the highest, which is no confidence interval."
)
UNRECORDED_SEEDS = " Some have no record of their code, so they may differ in that too."
TEMPLATES = Environment(
    loader=FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


@dataclass(frozen=True)
class Comparison:
    """The runs and the evaluations of one report, each under a short name of its own."""

    runs: dict[str, History]
    evaluations: dict[str, Evaluation]
    _curves: Curves

    @staticmethod
    def of(folders: list[Path], read: Callable[[Path], History] = History.of) -> "Comparison":
        """Read the folders of runs, evaluations and sweeps. Raise `UserError` for any other."""
        jobs = dict.fromkeys(job for folder in folders for job in _jobs_in(folder))
        histories = {job: read(job) for job in jobs if _is_run(job) or not is_evaluation(job)}
        evaluations = {job: Evaluation.of(job) for job in jobs if is_evaluation(job)}
        runs = [
            Subject.of(folder, history.settings, history.forked_at, history.last_step)
            for folder, history in histories.items()
        ]
        curves = named_curves(runs) if runs else {}
        evaluated = named([one.subject for one in evaluations.values()]) if evaluations else {}
        return Comparison(
            {name: histories[run.folder] for own in curves.values() for name, run in own.items()},
            {name: evaluations[subject.folder] for name, subject in evaluated.items()},
            curves,
        )

    @property
    def curves(self) -> dict[str, list[str]]:
        """The label of each curve, with the names of the runs that are its seeds."""
        return {label: list(runs) for label, runs in self._curves.items()}

    @property
    def band(self) -> str:
        """The sentence that explains the bands, or nothing if no curve has one."""
        seeds = [run for own in self._curves.values() if len(own) > 1 for run in own.values()]
        if not seeds:
            return ""
        return BAND if all(run.starts for run in seeds) else BAND + UNRECORDED_SEEDS

    @cached_property
    def pairs(self) -> list[PairedComparison]:
        """Each later evaluation against the first."""
        named = list(self.evaluations.items())
        return [PairedComparison.of(dict([named[0], other])) for other in named[1:]]

    def headlines(self) -> list[str]:
        """Return the lines that the terminal shows."""
        return list(map(one_line, [*self._run_lines(), *self._evaluation_lines()]))

    def section(self) -> Markup:
        """Return the report's HTML for all of this. It has no script."""
        evaluated = {name: one.subject for name, one in self.evaluations.items()}
        kinds = {"run": self._subjects, "evaluation": evaluated}
        kinds = {kind: subjects for kind, subjects in kinds.items() if subjects}
        folders = [one.folder for subjects in kinds.values() for one in subjects.values()]
        page = TEMPLATES.get_template("section.html").render(
            evaluations=self.evaluations,
            pairs=self.pairs,
            kinds=kinds,
            folders=dict(zip(folders, folder_names(folders), strict=True)),
            differences_between=Differences.between,
            resumes_of=resumes_of,
            without_secrets=KnownSecrets().hide,
            most_shown=MOST_SHOWN,
        )
        return Markup(page)

    @property
    def _subjects(self) -> dict[str, Subject]:
        return {name: run for own in self._curves.values() for name, run in own.items()}

    def _run_lines(self) -> Iterator[str]:
        if len(self.runs) > 1:
            differences = Differences.between(self._subjects)
            yield f"The runs differ in: {differences.summary() or 'nothing that was recorded'}."
            yield from differences.gaps
        for name, run in self._subjects.items():
            for step, change in resumes_of(run).items():
                yield f"After step {step:,}, {name} has changed: {change.summary()}."

    def _evaluation_lines(self) -> Iterator[str]:
        for name, evaluation in self.evaluations.items() if not self.pairs else ():
            for source, results in evaluation.results.items():
                accuracy = results["metrics"]["accuracy"]
                shown = "{value:.1%} ({low:.1%} to {high:.1%})".format(**accuracy)
                yield f"{name}, {source}: accuracy {shown}"
        for pair in self.pairs:
            yield f"{pair.after} against {pair.before}, with 95% intervals:"
            for source, outcome in pair.rows():
                yield from _outcome_lines(pair, source, outcome)
            yield from (f"  warning: {warning}" for warning in pair.warnings)


def _outcome_lines(pair: PairedComparison, source: str, outcome: SourceComparison) -> Iterator[str]:
    shared = f"  {source}: {len(outcome.matches.pairs):,} shared prompt(s)"
    if not outcome.accuracy:
        yield shared
        return
    yield f"{shared}, of which {len(outcome.rose):,} rose and {len(outcome.fell):,} fell"
    before, after, change = outcome.accuracy
    points = "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * part for part in change))
    yield f"    accuracy {before:.1%} -> {after:.1%}, {points}: {pair.verdict(change)}"
    if outcome.score:
        before, after, change = outcome.score
        amount = "{:+.3g} ({:+.3g} to {:+.3g})".format(*change)
        yield f"    score {before:.3g} -> {after:.3g}, {amount}: {pair.verdict(change)}"


def _is_run(folder: Path) -> bool:
    return (folder / RECORD).exists()


def _jobs_in(folder: Path) -> list[Path]:
    """Return the runs and evaluations of a sweep, which are its subfolders, or else the folder."""
    if _is_run(folder) or is_evaluation(folder):
        return [folder]
    jobs = [job for job in folder.glob("*/") if _is_run(job) or is_evaluation(job)]
    return sorted(jobs, key=lambda job: job.name.zfill(9)) or [folder]
