"""The requests of a sampling client."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from tinker import types

from config.errors import UserError
from tandem_internal.session_values import SampleSettings
from trainer.serve.clients import Client, Clients, Sampler
from trainer.serve.offer import Offer
from trainer.serve.results import Answer, awaited
from trainer.serve.samples import Question
from trainer.serve.scoring import Scoring
from trainer.serve.store import Store
from trainer.session.prompts import Prompts
from trainer.session.session import Session


class SamplingRequests:
    """Samples have no order, so each request is a task of its own."""

    def __init__(self, session: Session, offer: Offer, store: Store, clients: Clients) -> None:
        self._session = session
        self._scoring = Scoring(session)
        self._prompts = Prompts(session.tokenizer, session.vocab_size, session.context_length)
        self._offer = offer
        self._store = store
        self._clients = clients

    def create(self, request: types.CreateSamplingSessionRequest) -> Answer:
        client = self._clients.owner_of(request.session_id)
        sampler = Sampler()
        if request.base_model is not None:
            self._offer.require_model(request.base_model)
        if request.model_path is not None:
            record, saved = self._store.find(request.model_path)
            self._offer.require_loadable(record)
            sampler = Sampler(saved, record.path)
        sampler_id = client.add_sampler(request.sampling_session_seq_id, sampler)
        return types.CreateSamplingSessionResponse(sampling_session_id=sampler_id)

    def describe(self, sampler_id: str) -> Answer:
        sampler = self._clients.owner_of(sampler_id).sampler(sampler_id)
        return types.GetSamplerResponse(
            sampler_id=sampler_id, base_model=self._offer.name, model_path=sampler.path
        )

    def sample(self, request: types.SampleRequest, digest: bytes) -> Answer:
        """Start a request. `digest` tells a repeat from another request with the same number."""
        if request.sampling_session_id is None or request.seq_id is None:
            raise UserError("A sample needs sampling_session_id and seq_id. Upgrade tinker.")
        client = self._clients.owner_of(request.sampling_session_id)
        request_id = f"{request.sampling_session_id}:{request.seq_id}"
        if not client.results.is_repeat(request_id, digest):
            sampler = client.sampler(request.sampling_session_id)
            question = Question(request, self._offer, self._session.tokenizer.stop_ids)
            self._prompts.sampling(question.settings)  # This raises for a bad setting.
            client.results.require_room(question.size)
            client.has_reshaped_samples |= question.is_reshaped
            work = self._start(client, sampler, question, request_id)
            client.results.add(request_id, work, question.size, digest)
        ids = [_sequence_id(request_id, index) for index in range(request.num_samples)]
        return types.UntypedAPIFuture(request_id=request_id, sample_sequence_ids=ids)

    def _start(
        self, client: Client, sampler: Sampler, question: Question, request_id: str
    ) -> asyncio.Task[Answer]:
        if not (saved := sampler.saved):
            return asyncio.create_task(self._answer(client, None, question, request_id))
        if saved.is_deleted:
            raise UserError(
                f"{sampler.path} has expired, or was deleted or replaced. Create a new sampler."
                if sampler.path
                else "This sampler's weights are deleted: a client keeps only its "
                f"{self._offer.config.max_snapshots} most recently used snapshots. Give lasting "
                "ones a name with save_weights_for_sampler, or raise serve.max_snapshots."
            )
        release = self._store.hold(saved)
        task = asyncio.create_task(self._answer(client, saved.adapter, question, request_id))
        task.add_done_callback(lambda _: self._after_reading(task, saved.adapter, release))
        return task

    def _after_reading(
        self, task: asyncio.Task[Answer], weights: Path, then: Callable[[], None]
    ) -> None:
        """Call `then` once the session no longer reads these weights for a task that has ended."""
        if not (task.cancelled() or task.exception()):
            then()
            return
        # One of its calls may still run. An empty sample fails only after all earlier calls.
        last = awaited(self._session.sample(weights, [], SampleSettings()))
        asyncio.gather(last, return_exceptions=True).add_done_callback(lambda _: then())

    async def _answer(
        self, client: Client, weights: Path | None, question: Question, request_id: str
    ) -> Answer:
        async with client.window.taking(question.settings.n):
            # Results may have piled up since the request was accepted.
            client.results.require_memory(0)
            samples, answer = await question.ask(self._session, self._scoring, weights)
        if question.is_recorded:
            for index, sample in enumerate(samples):
                client.kept_samples.add(_sequence_id(request_id, index), sample)
        return answer


def _sequence_id(request_id: str, index: int) -> str:
    return f"{request_id}:{index}"
