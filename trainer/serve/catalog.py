"""What a `RestClient` asks: lists of runs and checkpoints, deleting, expiry and downloads."""

from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, TypeVar

from tinker import types

from config.errors import UserError
from trainer.serve.clients import Clients
from trainer.serve.offer import Offer
from trainer.serve.results import Answer
from trainer.serve.store import (
    EXTERNAL,
    SAMPLER,
    TRAINING,
    NotFoundError,
    Record,
    Run,
    Saved,
    Store,
)

T = TypeVar("T")


class Page(NamedTuple):
    limit: int
    offset: int

    def of(self, items: list[T]) -> tuple[list[T], types.Cursor]:
        cursor = types.Cursor(offset=self.offset, limit=self.limit, total_count=len(items))
        return items[self.offset : self.offset + self.limit], cursor


class Catalog:
    """The server has one owner, so whoever has the key sees everything."""

    def __init__(self, offer: Offer, store: Store, clients: Clients) -> None:
        self._offer = offer
        self._store = store
        self._clients = clients

    def capabilities(self) -> Answer:
        model = types.SupportedModel(
            model_name=self._offer.name,
            max_context_length=self._offer.context_length,
            trainable=True,
            sampleable=True,
        )
        return types.GetServerCapabilitiesResponse(supported_models=[model])

    def sessions(self, page: Page) -> Answer:
        return types.ListSessionsResponse(sessions=page.of(list(self._clients.open))[0])

    def session(self, client_id: str) -> Answer:
        if not (client := self._clients.open.get(client_id)):
            raise NotFoundError(f"The server has no open session {client_id!r:.100}.")
        return types.GetSessionResponse(
            training_run_ids=list(client.trainees),
            sampler_ids=list(client.samplers),
            user_metadata=client.metadata,
        )

    def runs(self, page: Page) -> Answer:
        known = self._runs()
        newest_first = sorted(known, key=lambda run_id: -known[run_id][1])
        shown, cursor = page.of(newest_first)
        runs = [self._described(*known[run_id]) for run_id in shown]
        return types.TrainingRunsResponse(training_runs=runs, cursor=cursor)

    def run(self, run_id: str) -> Answer:
        return self._described(*self._run(run_id))

    def checkpoints(self, page: Page) -> Answer:
        shown, cursor = page.of(self._store.checkpoints())
        listed = [_checkpoint(*one) for one in shown]
        return types.CheckpointsListResponse(checkpoints=listed, cursor=cursor)

    def checkpoints_of(self, run_id: str) -> Answer:
        self._run(run_id)
        listed = [_checkpoint(*one) for one in self._store.checkpoints(run_id)]
        return types.CheckpointsListResponse(checkpoints=listed)

    def weights_info(self, path: str) -> Answer:
        run = self._store.find(path)[0].run
        return types.WeightsInfoResponse(
            base_model=run.base_model,
            is_lora=True,
            lora_rank=run.rank,
            train_attn=run.attention,
            train_mlp=run.mlp,
            train_unembed=run.head,
        )

    def delete(self, path: str) -> None:
        self._store.delete(self._store.find(path)[0].path)

    def set_ttl(self, path: str, seconds: int | None) -> None:
        record, saved = self._store.find(path)
        changed = replace(record)
        changed.expire_in(seconds)
        self._store.write_record(changed, saved)
        record.expires = changed.expires

    def exported_files(self, path: str) -> dict[str, Path]:
        record, saved = self._store.find(path)
        if record.kind != EXTERNAL:
            raise UserError(
                f"{record.path} is no export. Use save_weights_external, or the cookbook's "
                "weights.download."
            )
        return {file.name: file for file in saved.adapter.iterdir()}

    def _runs(self) -> dict[str, tuple[Run, float]]:
        """Return the runs that are alive or have a checkpoint, with the time of their last use."""
        oldest_first = reversed(self._store.checkpoints())
        runs = {record.run.id: (record.run, record.created) for record, _ in oldest_first}
        for client in self._clients.open.values():
            runs |= {key: (one.run, one.last_request) for key, one in client.trainees.items()}
        return runs

    def _run(self, run_id: str) -> tuple[Run, float]:
        if not (found := self._runs().get(run_id)):
            raise NotFoundError(f"The run {run_id!r:.100} is not alive, and has no checkpoint.")
        return found

    def _described(self, run: Run, last_use: float) -> types.TrainingRun:
        oldest_first = reversed(self._store.checkpoints(run.id))
        latest = {record.kind: _checkpoint(record, saved) for record, saved in oldest_first}
        return types.TrainingRun(
            training_run_id=run.id,
            base_model=run.base_model,
            model_owner="owner",
            is_lora=True,
            lora_rank=run.rank,
            last_request_time=moment(last_use),
            last_checkpoint=latest.get(TRAINING),
            last_sampler_checkpoint=latest.get(SAMPLER),
            user_metadata=run.user_metadata,
        )


def moment(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def _checkpoint(record: Record, saved: Saved) -> types.Checkpoint:
    parsed = types.ParsedCheckpointTinkerPath.from_tinker_path(record.path)
    return types.Checkpoint(
        checkpoint_id=parsed.checkpoint_id,
        checkpoint_type=parsed.checkpoint_type,
        time=moment(record.created),
        tinker_path=record.path,
        size_bytes=saved.size,
        user_metadata=record.user_metadata,
        expires_at=None if record.expires is None else moment(record.expires),
        base_model=record.run.base_model,
    )
