"""The clients of a server, each with its adapters, samplers and results.

A client is one `ServiceClient`, which the protocol calls a session. Every id that it gets begins
with its own and a colon.
"""

import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from config.errors import UserError
from config.log import log
from config.schema.serve import ServeConfig
from trainer.serve.order import NumberedJobs
from trainer.serve.results import Results
from trainer.serve.stability import Kept, KeptSamples
from trainer.serve.store import TRAINING, NotFoundError, Run, Saved, Store
from trainer.serve.window import Window

MOST_SAMPLERS = 100_000
REMEMBERED_ENDINGS = 10_000
LONGEST_METADATA = 65_536


@dataclass
class Sampler:
    """The weights that a sampling client uses. With none, it samples the base model."""

    saved: Saved | None = None
    path: str | None = None


@dataclass
class Trainee:
    """An adapter in training. The protocol calls it a model."""

    run: Run
    jobs: NumberedJobs
    in_flight: Sampler = field(default_factory=Sampler)
    """The one sampler behind all of its in-flight sampling clients."""
    last_request: float = field(default_factory=time.time)


class Client:
    """What the server holds for one client, until that closes or falls silent."""

    def __init__(self, config: ServeConfig, store: Store, metadata: dict[str, str] | None) -> None:
        self.id = uuid.uuid4().hex[:16]
        self.metadata = metadata
        self.last_seen = time.monotonic()
        self.is_closed = False
        self.results = Results(config)
        self.window = Window(config.max_running_samples)
        self.has_reshaped_samples = False
        """Whether it has sampled with a temperature, top-p or top-k."""
        self.kept_samples = KeptSamples(config.max_client_mb)
        self.trainees: dict[str, Trainee] = {}
        self.samplers: dict[str, Sampler] = {}
        self._snapshots: dict[Saved, None] = {}
        """Those without a name, with the least recently used first."""
        self._max_snapshots = config.max_snapshots
        self._store = store

    def trainee(self, model_id: str) -> Trainee:
        if model_id not in self.trainees:
            raise NotFoundError(f"The training client {model_id!r:.100} was never created.")
        return self.trainees[model_id]

    def add_sampler(self, number: int, sampler: Sampler) -> str:
        sampler_id = f"{self.id}:sample:{number}"
        self.samplers.setdefault(sampler_id, sampler)
        if len(self.samplers) > MOST_SAMPLERS:
            del self.samplers[next(iter(self.samplers))]
        return sampler_id

    def sampler(self, sampler_id: str) -> Sampler:
        """Return a sampler, which now counts as the most recently used."""
        if not (sampler := self.samplers.pop(sampler_id, None)):
            raise NotFoundError(f"The server has no sampler {sampler_id!r:.100}. Create a new one.")
        self.samplers[sampler_id] = sampler
        if sampler.saved and sampler.saved in self._snapshots:
            self._snapshots[sampler.saved] = self._snapshots.pop(sampler.saved)
        return sampler

    def keep_snapshot(self, saved: Saved) -> None:
        """Take charge of a snapshot. The SDK never says when it has dropped a sampling client."""
        self._snapshots[saved] = None
        self._discard_snapshots(keeping=0 if self.is_closed else self._max_snapshots)

    def close(self) -> None:
        self.is_closed = True
        self.results.cancel_all()
        self._discard_snapshots(keeping=0)
        for trainee in self.trainees.values():
            trainee.jobs.close()

    def _discard_snapshots(self, keeping: int) -> None:
        while len(self._snapshots) > keeping:
            oldest = next(iter(self._snapshots))
            del self._snapshots[oldest]
            self._store.discard(oldest)


class Clients:
    """The open clients. One that is no longer among them is told why, and how to go on."""

    def __init__(self, config: ServeConfig, store: Store) -> None:
        self.open: dict[str, Client] = {}
        self._config = config
        self._store = store
        self._endings: dict[str, str] = {}

    def add(self, metadata: dict[str, str] | None) -> Client:
        if len(self.open) >= self._config.max_clients:
            raise UserError(
                f"The server has the {self._config.max_clients} clients of serve.max_clients. "
                "Close a ServiceClient, or raise it."
            )
        client = Client(self._config, self._store, metadata)
        self.open[client.id] = client
        return client

    def owner_of(self, some_id: str) -> Client:
        """Return the client that an id belongs to, which has thereby shown that it is alive."""
        client_id = some_id.partition(":")[0]
        if client := self.open.get(client_id):
            client.last_seen = time.monotonic()
            return client
        cause = self._endings.get(client_id, "The server has restarted since this client began")
        raise NotFoundError(
            f"{cause}, so its unsaved state is lost. Create a new ServiceClient"
            f"{self._way_to_resume(some_id)}."
        )

    def kept_sample(self, sequence_id: str) -> Kept | None:
        client = self.open.get(sequence_id.partition(":")[0])
        return client.kept_samples.get(sequence_id) if client else None

    def close(self, client: Client, cause: str) -> None:
        del self.open[client.id]
        client.close()
        self._endings[client.id] = cause
        if len(self._endings) > REMEMBERED_ENDINGS:
            del self._endings[next(iter(self._endings))]

    def tidy(self) -> None:
        """Drop the clients that have fallen silent, and the others' old replies."""
        timeout_s = self._config.client_timeout_s
        for client in list(self.open.values()):
            client.results.forget_delivered()
            if time.monotonic() - client.last_seen > timeout_s:
                silence = f"was silent for the {timeout_s:g} s of serve.client_timeout_s"
                log.info("Client %s %s, and is dropped.", client.id, silence)
                self.close(client, f"This client {silence}")

    def _way_to_resume(self, some_id: str) -> str:
        client_id, *rest = some_id.split(":")[:3]
        prefix = ":".join([client_id, *rest, ""] if rest[:1] == ["train"] else [client_id, ""])
        for record, _ in self._store.checkpoints():
            if record.kind == TRAINING and f"{record.run.id}:".startswith(prefix):
                return f", and resume from the latest checkpoint, {record.path}"
        return ""


def checked_metadata(given: Mapping[str, object] | None) -> dict[str, str] | None:
    """Return a client's notes as text, unless they are too long to keep."""
    if given and len(str(given)) > LONGEST_METADATA:
        raise UserError(f"user_metadata has over {LONGEST_METADATA:,} characters. Shorten it.")
    return {name: str(value) for name, value in given.items()} if given else None
