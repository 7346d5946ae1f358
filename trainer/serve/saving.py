"""The three kinds of save. Each runs at its turn among the requests of its adapter."""

import asyncio
from pathlib import Path

from tinker import types

from config.log import log
from trainer.serve.clients import Client, Sampler, Trainee, checked_metadata
from trainer.serve.encryption import encrypt, recipients_of
from trainer.serve.results import Answer, awaited
from trainer.serve.store import EXTERNAL, SAMPLER, TRAINING, Record, Store, Writer
from trainer.session.session import Session


class Saving:
    """It saves one adapter."""

    def __init__(self, session: Session, store: Store, client: Client, trainee: Trainee) -> None:
        self._session = session
        self._store = store
        self._client = client
        self._trainee = trainee

    async def state(self, request: types.SaveWeightsRequest) -> Answer:
        record = self._record(TRAINING, request.path, request.ttl_seconds, request.user_metadata)
        await self._add(record, self._write_state, request.overwrite)
        return types.SaveWeightsResponse(path=record.path)

    async def for_sampler(self, request: types.SaveWeightsForSamplerRequest) -> Answer:
        if request.sampling_session_seq_id is None:
            record = self._record(SAMPLER, request.path, request.ttl_seconds, request.user_metadata)
            await self._add(record, self._write_weights)
            return types.SaveWeightsForSamplerResponseInternal(path=record.path)
        saved = await self._store.add_snapshot(self._write_weights)
        if request.kind == "inflight":
            sampler = self._trainee.in_flight
            if sampler.saved:
                self._store.discard(sampler.saved)
            sampler.saved = saved
        else:
            sampler = Sampler(saved)
            self._client.keep_snapshot(saved)
        sampler_id = self._client.add_sampler(request.sampling_session_seq_id, sampler)
        return types.SaveWeightsForSamplerResponseInternal(sampling_session_id=sampler_id)

    async def for_export(self, request: types.SaveWeightsExternalRequest) -> Answer:
        async def write(folder: Path) -> None:
            await self._write_weights(folder)
            if recipients:
                await asyncio.to_thread(encrypt, folder, recipients)

        recipients = recipients_of(request.age_encryption_recipients or [])
        record = self._record(EXTERNAL, request.path, request.ttl_seconds)
        await self._add(record, write)
        return types.SaveWeightsExternalResponseInternal(path=record.path)

    def _record(
        self, kind: str, name: str | None, ttl_s: int | None, metadata: dict[str, str] | None = None
    ) -> Record:
        record = Record(self._trainee.run, kind, name or "", checked_metadata(metadata))
        record.expire_in(ttl_s)
        return record

    async def _add(self, record: Record, write: Writer, overwrite: bool = False) -> None:
        saved = await self._store.add_checkpoint(record, write, overwrite)
        log.info("Saved %s in %s", record.path, saved.adapter)

    async def _write_state(self, folder: Path) -> None:
        await awaited(self._session.save(self._trainee.run.id, folder, True))

    async def _write_weights(self, folder: Path) -> None:
        await awaited(self._session.save(self._trainee.run.id, folder, False))
