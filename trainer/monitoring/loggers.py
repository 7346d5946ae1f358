"""The logger backends of `trainer.logger`. Each imports its library only when it is used."""

import functools
import netrc
import os
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from config.errors import one_line
from config.log import log
from tandem_internal.machine import is_reachable
from tandem_internal.registry import Registry
from trainer.console.bars import is_terminal, print_line
from trainer.console.headlines import compact_line
from trainer.monitoring.metrics_file import MetricsFile
from trainer.storage.shared_outputs import OWNER, Owner, own_folder

VERL_ONLY_LOGGERS = ("clearml", "vemlp_wandb")
WANDB_TIMEOUT_S = 10
SAMPLE_COLUMNS = ("input", "output", "score")


class Logger:
    """The base class of logger backends. A logger is built and called on a thread of its own."""

    keeps_every_step = False
    """Whether its service cannot take a step back. After a rewind, such a logger is built again for
    a new run."""
    run_id_variable = ""
    """The environment variable with which the user may name the service's run, which then never
    changes."""
    has_failed = False

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        """Start logging.

        `settings` is the config as nested dicts, plus `run_id`, and `folder` is the run folder.
        """

    def log(self, step: int, metrics: dict[str, float]) -> None:
        """Record the metrics of one step."""
        raise NotImplementedError

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Record the samples of `trainer.log_val_generations`.

        They arrive before the metrics of their step.
        """

    def rewind(self, step: int) -> None:
        """Forget the steps after this one, if that is possible.

        It is called at every start and recovery.
        """

    def mark_failed(self) -> None:
        """Note that the run has ended with an error or a signal. `close` follows."""
        self.has_failed = True

    def close(self) -> None:
        """Flush and release whatever the logger holds, at the end of the run."""


LOGGERS: Registry[type[Logger]] = Registry()
register_logger = LOGGERS.register


def project_named(service: str, project: str, accepted: str) -> str:
    """Return the project's name as a service accepts it, and say so if that is not the user's."""
    if accepted != project:
        log.warning(
            "note: %s does not accept the project %r, so it logs to %r.", service, project, accepted
        )
    return accepted


@register_logger("console")
class ConsoleLogger(Logger):
    """A logger that prints each step's headlines and, unless a person watches, all its metrics."""

    is_compact = False
    """Whether a person reads the lines even without a terminal, as in a notebook."""
    _seconds_left: float | None = None

    def expect_end(self, seconds_left: float | None) -> None:
        """Note the time left for the next line."""
        self._seconds_left = seconds_left

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if is_terminal():  # A bar shows the time left.
            print_line(one_line(compact_line(step, metrics)))
            return
        if not self.is_compact:
            print_line(one_line(_verls_line(step, metrics)))
        # In a file it goes to stderr, so that a script which reads stdout finds only verl's lines.
        short_line = compact_line(step, metrics, self._seconds_left)
        print_line(one_line(short_line), to_stderr=not self.is_compact)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for sample in samples:
            fields = " - ".join(f"{name}:{sample[name]!r}" for name in SAMPLE_COLUMNS)
            print_line(f"sample at step {step}: {fields}")


def _verls_line(step: int, metrics: dict[str, float]) -> str:
    # A data source's name is part of its metrics', and must not pass for the start of another
    # field.
    fields = [
        f"{name.replace(' - ', ' _ ')}:{value if isinstance(value, int) else f'{value:.6g}'}"
        for name, value in metrics.items()
    ]
    return " - ".join([f"step:{step}", *fields])


@register_logger("wandb")
class WandbLogger(Logger):
    """A logger for Weights & Biases, which logs offline without an API key or a server."""

    keeps_every_step, run_id_variable = True, "WANDB_RUN_ID"

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        import wandb

        trainer, self._table = settings["trainer"], wandb.Table
        if offline := why_wandb_is_offline():
            log.warning(
                "%s, so it logs offline, under %s. `wandb sync` uploads that later.",
                offline,
                folder,
            )
        project = trainer["project_name"]
        self._run = wandb.init(
            project=project_named("wandb", project, re.sub(r"[/\\#?%:]", "_", project)[:128]),
            name=trainer["experiment_name"],
            group=trainer["group_name"],
            config=settings,
            id=settings["run_id"],
            resume=None if offline or wandb.setup().settings.mode != "online" else "allow",
            dir=folder,
            mode="offline" if offline else None,
            # The metadata would hold the command line, with any secret in it.
            settings=wandb.Settings(console="off", quiet=True, x_disable_meta=True),
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step, commit=True)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        table = self._table(
            list(SAMPLE_COLUMNS), [[sample[name] for name in SAMPLE_COLUMNS] for sample in samples]
        )
        # The step's metrics follow, and wandb takes nothing more for a step that is committed.
        self._run.log({"val/generations": table}, step=step, commit=False)

    def close(self) -> None:
        self._run.finish(int(self.has_failed))


def why_wandb_is_offline() -> str | None:
    """Return why wandb cannot log online, or None if it can or the user chose another mode.

    Left to itself, wandb would keep retrying, or ask for a key, which a batch job cannot answer.
    """
    import wandb

    settings = wandb.setup().settings
    if settings.mode != "online":
        return None
    has_key = settings.api_key or settings.identity_token_file
    if not (has_key or _in_netrc(urlsplit(settings.base_url).netloc)):
        return "wandb has no API key (WANDB_API_KEY or `wandb login`)"
    return (
        None
        if is_reachable(settings.base_url, WANDB_TIMEOUT_S)
        else "wandb's server cannot be reached"
    )


def _in_netrc(host: str) -> bool:
    try:
        return bool(netrc.netrc(os.environ.get("NETRC")).authenticators(host))
    except (OSError, netrc.NetrcParseError):
        return False


@register_logger("tensorboard")
class TensorboardLogger(Logger):
    """A logger that writes to TENSORBOARD_DIR, or else to `tensorboard/` in the run folder."""

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        from torch.utils.tensorboard import SummaryWriter

        named = os.environ.get("TENSORBOARD_DIR")
        # TensorBoard would take a second run for a rewind, and hide the first.
        if named and "://" not in named:
            is_empty = not any(Path(named).glob("*tfevents*"))
            named = str(own_folder(Path(named), Owner(settings["run_id"], folder), is_empty))
        self._open = functools.partial(SummaryWriter, named or folder / "tensorboard")
        self._writer: Any = None
        """It is opened by `rewind`, which comes before any other call."""

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now = time.time()
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step, now)
        self._writer.flush()

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        # TensorBoard reads Markdown, in which indented lines are shown as they are.
        fields = [f"{name}: {sample[name]}" for sample in samples for name in SAMPLE_COLUMNS]
        text = "\n".join(f"    {line}" for field in fields for line in field.splitlines())
        self._writer.add_text("val/generations", text, step)

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def rewind(self, step: int) -> None:
        """Open a new writer, which has TensorBoard drop the later steps."""
        self.close()
        self._writer = self._open(purge_step=step + 1)


@register_logger("file")
class FileLogger(Logger):
    """A logger that writes JSON Lines where verl's does, unless another run has that file."""

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        trainer = settings["trainer"]
        root = Path(os.environ.get("VERL_FILE_LOGGER_ROOT", ".")).expanduser()
        # A name may begin with a slash, as a model's path does, and must still stay under the root.
        default = root / f"{trainer['project_name']}/{trainer['experiment_name']}.jsonl".lstrip("/")
        named = Path(os.environ.get("VERL_FILE_LOGGER_PATH") or default)
        self._file = MetricsFile(_own_file(named, Owner(settings["run_id"], folder)))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._file.append(step, metrics)

    def rewind(self, step: int) -> None:
        self._file.rewind(step)

    def close(self) -> None:
        self._file.flush()


def _own_file(named: Path, run: Owner) -> Path:
    """Return the file for a run. That of an earlier run in the same run folder is moved aside."""
    if named.exists() and not named.is_file():  # A device cannot be owned.
        return named
    marker = named.with_name(f"{OWNER}.{named.stem}")
    own = named.with_stem(f"{named.stem}-{run.name}")
    earlier, is_empty = Owner.read(marker), not (named.exists() and named.stat().st_size)
    if own.exists() or not run.claim(marker, is_empty):
        log.warning("note: %s belongs to another run, so this one's metrics go to %s", named, own)
        return own
    if earlier and earlier.run_id != run.run_id and not is_empty:
        named.rename(named.with_stem(f"{named.stem}-{earlier.name}"))
    return named
