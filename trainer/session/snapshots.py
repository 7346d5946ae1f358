"""The files from which the engines read an adapter as it was when a sample was asked for.

An engine may read a folder again after a pause, so no path may ever hold two adapters. That is why
even a saved adapter is copied: its owner may replace it.
"""

import itertools
import shutil
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from pathlib import Path

from config.errors import UserError
from rollout.models.files import ADAPTER_SETTINGS
from trainer.cluster.adapters import identity_of
from trainer.cluster.policies import Policy
from workers.models.adapter_files import WEIGHTS_FILE

IDLE_COPIES = 16
"""How many copies of saved adapters are kept while no sample needs them."""


class Snapshots:
    """A folder for each version of an adapter that is sampled. It stays until it is released."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = itertools.count()
        self._newest: dict[str | Path, tuple[Hashable, Path]] = {}
        """The version and the snapshot of each policy and saved adapter, by the last use."""
        self._users: Counter[Path] = Counter()
        """For each snapshot, its running groups, and one more while it is among the newest."""
        self._lock = threading.Lock()  # A group may end on the generator's thread.

    def of_policy(self, name: str, policy: Policy) -> Path:
        return self._acquire(name, policy.version, partial(policy.save, with_optimizer=False))

    def of_saved(self, saved: Path) -> Path:
        snapshot = self._acquire(saved, identity_of(saved), partial(_copy, saved))
        for source in [one for one in self._newest if isinstance(one, Path)][:-IDLE_COPIES]:
            self.forget(source)
        return snapshot

    def release(self, snapshot: Path) -> None:
        self._count(snapshot, -1)

    def forget(self, source: str | Path) -> None:
        if newest := self._newest.pop(source, None):
            self.release(newest[1])

    def _acquire(
        self, source: str | Path, version: Hashable, write: Callable[[Path], None]
    ) -> Path:
        if source not in self._newest or self._newest[source][0] != version:
            self.forget(source)
            write(snapshot := self._folder / str(next(self._numbers)))
            self._count(snapshot, +1)
        else:
            _, snapshot = self._newest.pop(source)
        self._newest[source] = version, snapshot
        self._count(snapshot, +1)
        return snapshot

    def _count(self, snapshot: Path, change: int) -> None:
        with self._lock:
            self._users[snapshot] += change
            if not self._users[snapshot]:
                del self._users[snapshot]
                shutil.rmtree(snapshot, ignore_errors=True)


def _copy(saved: Path, snapshot: Path) -> None:
    try:
        snapshot.mkdir()
        for name in (ADAPTER_SETTINGS, WEIGHTS_FILE):
            shutil.copyfile(saved / name, snapshot / name)
    except OSError as error:
        shutil.rmtree(snapshot, ignore_errors=True)
        raise UserError(
            f"The adapter cannot be copied for the engines ({error.strerror}). Make room in "
            "trainer.default_local_dir."
        ) from None
