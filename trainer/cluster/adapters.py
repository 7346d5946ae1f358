"""Any number of LoRA adapters on one frozen actor, each of which trains as it would alone."""

import itertools
from pathlib import Path
from typing import TypeVar, overload

from config.errors import UserError, first_line
from config.log import log
from tandem_internal.session_values import NewAdapter
from trainer.cluster.models import Models
from trainer.cluster.policies import LARGEST, FrozenPolicy, Policy, raise_failure
from trainer.storage.policy_folder import require_loadable
from workers.models.adapter_files import WEIGHTS_FILE
from workers.models.hosted_adapter import AdaptableLayers, AdapterShape
from workers.policies import FailedCall, Key

LOADED_FOLDERS = 4
"""How many saved adapters stay in the workers' host memory, to be scored again."""
KNOWN_FOLDERS = 4096
Identity = tuple[Path, int, int]
Value = TypeVar("Value")
_KEYS = itertools.count()


class AdapterPolicy(Policy):
    """One adapter. Its folder is a peft adapter."""

    def __init__(self, models: Models, saved: "SavedAdapters") -> None:
        super().__init__(models)
        self.rank, self.has_head = AdapterShape(0, False)
        self._saved = saved

    @property
    def key(self) -> Key:
        if self._key is None:
            raise UserError("This adapter has been removed. Create or load it again.")
        return self._key

    def start(self, shape: NewAdapter) -> None:
        """Give it the starting values of a new adapter."""
        self._group.create_adapter(key := next(_KEYS), shape)
        self._become(key, AdapterShape(shape.rank, shape.head))

    def release(self) -> None:
        """Free its memory on the workers."""
        if self._key is not None:
            self._group.remove_adapter(self._key)
        self._key = None

    def save(self, folder: Path, with_optimizer: bool) -> None:
        super().save(folder, with_optimizer)
        self._saved.note(folder, AdapterShape(self.rank, self.has_head))

    def _write(self, folder: Path, with_optimizer: bool) -> list[FailedCall | None]:
        return self._group.save_adapter(self.key, folder, with_optimizer)

    def _read(self, folder: Path, with_optimizer: bool) -> None:
        identity_of(folder)  # It refuses pickled weights.
        answers = self._group.load_adapter(key := next(_KEYS), folder, with_optimizer)
        raise_failure(answers)
        self._become(key, answers[0])

    def _become(self, key: int, shape: AdapterShape) -> None:
        self.release()
        self._key = key
        self.rank, self.has_head = shape


class SavedAdapters:
    """What the driver knows of adapters' folders, and the few that the workers hold to score."""

    def __init__(self, models: Models, layers: AdaptableLayers) -> None:
        self._models = models
        self._layers = layers
        self._shapes: dict[Identity, AdapterShape] = {}
        self._loaded: dict[Identity, AdapterPolicy] = {}
        """Each of the two begins with the entry that was used longest ago."""

    def shape_of(self, folder: Path) -> AdapterShape:
        """Return the shape of a folder's adapter, which is read and checked only once."""
        if not (shape := self._shapes.get(identity_of(folder))):
            require_loadable(folder, with_optimizer=False)
            shape = self._layers.shape_of(self._layers.read(folder.absolute()))
        self.note(folder, shape)
        return shape

    def note(self, folder: Path, shape: AdapterShape) -> None:
        """Remember that a folder is sound."""
        _keep_as_newest(self._shapes, identity_of(folder), shape, KNOWN_FOLDERS)

    def key_of(self, folder: Path) -> Key:
        """Return the workers' key of a folder's adapter, after loading it if they lack it."""
        identity = identity_of(folder)
        if not (adapter := self._loaded.get(identity)):
            adapter = AdapterPolicy(self._models, self)
            adapter.load(folder, with_optimizer=False)
        if oldest := _keep_as_newest(self._loaded, identity, adapter, LOADED_FOLDERS):
            oldest.release()
        return adapter.key


class SavedAdapter(FrozenPolicy):
    """The adapter in a folder. It reaches the workers with its first `forward`."""

    def __init__(self, models: Models, folder: Path, saved: SavedAdapters) -> None:
        super().__init__(models)
        self.rank, self.has_head = saved.shape_of(folder)
        self._folder = folder
        self._saved = saved

    @property
    def key(self) -> Key:
        return self._saved.key_of(self._folder)


class Adapters:
    """The adapters on an actor whose role has `hosts_adapters`, by name."""

    def __init__(self, models: Models) -> None:
        assert models.actor.role.hosts_adapters
        self._models = models
        self._layers = AdaptableLayers(models.actor.role)
        self.by_name: dict[str, AdapterPolicy] = {}
        self._saved = SavedAdapters(models, self._layers)
        if self._layers.has_experts:
            log.warning(
                "warning: The adapters of %s leave its routed experts and their routers frozen. "
                "`mlp` adapts only shared experts and dense layers.",
                models.actor.role.model.path,
            )

    def create(self, name: str, shape: NewAdapter) -> AdapterPolicy:
        if name in self.by_name:
            raise UserError(f"There is an adapter {name!r} already. Remove it, or choose a name.")
        self._require_usable(shape)
        self.by_name[name] = policy = AdapterPolicy(self._models, self._saved)
        policy.start(shape)
        return policy

    def load(self, name: str, folder: Path, with_optimizer: bool) -> AdapterPolicy:
        """Load a peft folder into a new or an existing adapter, which takes its shape."""
        policy = self.by_name.get(name) or AdapterPolicy(self._models, self._saved)
        policy.load(folder, with_optimizer)
        self.by_name[name] = policy
        return policy

    def remove(self, name: str) -> None:
        if name not in self.by_name:
            raise UserError(f"There is no adapter {name!r} to remove.")
        self.by_name.pop(name).release()

    @overload
    def frozen(self, folder: Path) -> SavedAdapter: ...

    @overload
    def frozen(self, folder: None) -> FrozenPolicy: ...

    def frozen(self, folder: Path | None) -> FrozenPolicy:
        """Return a saved adapter or, for None, the base model. This calls no worker."""
        if folder is None:
            return FrozenPolicy(self._models)
        return SavedAdapter(self._models, folder, self._saved)

    def _require_usable(self, shape: NewAdapter) -> None:
        if not (isinstance(shape.alpha, int | float) and 0 < shape.alpha <= LARGEST):
            raise UserError(f"An adapter's alpha is a number above 0, not {shape.alpha!r}.")
        if not self._layers.chosen_by(shape):
            raise UserError(
                f"This adapter would have no layer of {self._models.actor.role.model.path} to "
                "train. Turn `attention` on."
            )


def identity_of(folder: Path) -> Identity:
    """Return what tells an adapter's folder from any other, and from a later one in its place."""
    try:
        status = (folder / WEIGHTS_FILE).stat()
    except (OSError, ValueError) as error:
        raise UserError(
            f"{folder} is no peft adapter in safetensors ({first_line(error)}). Name a folder that "
            "holds one."
        ) from None
    return folder.absolute(), status.st_ino, status.st_mtime_ns


def _keep_as_newest(
    cache: dict[Identity, Value], identity: Identity, value: Value, limit: int
) -> Value | None:
    """Put an entry at the end of a cache, and return any that has had to make room."""
    cache.pop(identity, None)
    cache[identity] = value
    return cache.pop(next(iter(cache))) if len(cache) > limit else None
