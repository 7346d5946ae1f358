"""The requests of a training client."""

import asyncio
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError
from config.log import log, warn_once
from tandem_internal.session_values import Adam, NewAdapter
from trainer.serve import stability
from trainer.serve.clients import Client, Clients, Trainee, checked_metadata
from trainer.serve.datums import STABLE_REINFORCE, read_pass
from trainer.serve.layout import Layout
from trainer.serve.offer import Offer
from trainer.serve.order import Job, NumberedJobs
from trainer.serve.results import Answer, awaited
from trainer.serve.saving import Saving
from trainer.serve.store import TRAINING, Run, Store
from trainer.session.session import Session

ALPHA = 32
"""The SDK sends no alpha. This is the one in the vendor's exports."""
MOST_SKIPPED = 1024
ONLY_ADAM = "This server has only AdamW, not {!r:.40}. Leave out `optimizer`, and use AdamParams."
OFF_POLICY = (
    "warning: Client %s has sampled with a temperature, top_p or top_k. A pass uses none of them, "
    "so such samples are off-policy, and a loss may clip or mask many of their tokens."
)
Prepare = Callable[[Client, Trainee], tuple[Job, int]]
"""It checks a request, and returns its job with the bytes that the job holds."""
Amends = Callable[[str, str], None]
"""It keeps an adapter's gradient sound after a refusal, and takes the adapter and the cause."""


class Training:
    """It creates adapters, and queues their requests. A repeated request is applied once."""

    def __init__(self, session: Session, offer: Offer, store: Store, clients: Clients) -> None:
        self._session = session
        self._offer = offer
        self._store = store
        self._clients = clients
        self._lives: set[asyncio.Task[None]] = set()
        """A task for each adapter that the session holds."""

    def create(self, request: types.CreateModelRequest) -> Answer:
        self._offer.require_model(request.base_model)
        _require_adam(request.optimizer_config)
        if (lora := request.lora_config) is None:
            raise UserError("This server trains only adapters. Use create_lora_training_client.")
        self._offer.require_rank(lora.rank)
        parts = lora.train_attn, lora.train_mlp, lora.train_unembed
        metadata = checked_metadata(request.user_metadata)
        run = Run(_model_id(request), self._offer.name, lora.rank, *parts, metadata)
        seed = secrets.randbits(63) if lora.seed is None else lora.seed % 2**63

        async def create() -> Answer:
            adapter = NewAdapter(lora.rank, ALPHA, seed, *parts)
            await awaited(self._session.create(run.id, adapter))
            return types.CreateModelResponse(model_id=run.id)

        return self._begin(run, create)

    def load(self, request: types.LoadWeightsRequest) -> Answer:
        record, saved = self._store.find(request.path)
        self._offer.require_loadable(record)
        self._offer.require_model(request.base_model or self._offer.name)
        _require_adam(request.optimizer_config)
        if request.optimizer and record.kind != TRAINING:
            raise UserError(
                f"{record.path} has no optimizer. Use create_training_client_from_state, or a "
                "checkpoint of save_state."
            )
        metadata = checked_metadata(request.user_metadata)
        run = replace(record.run, id=_model_id(request), user_metadata=metadata)

        async def load() -> Answer:
            release = self._store.hold(saved)
            try:
                await awaited(self._session.load(run.id, saved.adapter, request.optimizer))
            finally:
                release()
            return types.LoadWeightsResponse(path=record.path, model_id=run.id)

        return self._begin(run, load)

    def describe(self, request: types.GetInfoRequest) -> Answer:
        run = self._clients.owner_of(request.model_id).trainee(request.model_id).run
        model = types.ModelData(model_name=self._offer.name, tokenizer_id=self._offer.name)
        return types.GetInfoResponse(
            model_id=run.id, model_data=model, is_lora=True, lora_rank=run.rank
        )

    def forward_backward(self, request: pb.ForwardBackwardRequest) -> Answer:
        verb = self._session.forward if request.forward_only else self._session.forward_backward

        def prepare(client: Client, trainee: Trainee) -> tuple[Job, int]:
            room = client.results.require_room
            given = read_pass(request, self._offer, self._clients.kept_sample, room)
            if request.loss_fn == STABLE_REINFORCE:
                warn_once(client.id, "note: %s", stability.NOTE)
            if client.has_reshaped_samples and request.loss_fn != "cross_entropy":
                warn_once(client.id, OFF_POLICY, client.id)

            async def compute() -> Answer:
                layout = Layout(given.datums)
                call = verb(trainee.run.id, layout.rows, given.loss, given.options)
                return layout.answer(await awaited(call))

            return compute, given.size

        if_refused = None if request.forward_only else self._invalidate_gradient
        return self._queue(request, prepare, if_refused)

    def optim_step(self, request: types.OptimStepRequest) -> Answer:
        async def step(adam: Adam) -> Answer:
            metrics = await awaited(self._session.optim_step(request.model_id, adam))
            return types.OptimStepResponse(metrics=metrics)

        def prepare(*_: object) -> tuple[Job, int]:
            return partial(step, _adam_of(request.optim_params)), 0

        return self._queue(request, prepare, self._drop_gradient)

    def save(self, how: Callable[[Saving, Any], Awaitable[Answer]], request: Any) -> Answer:
        """Queue a request for one of the methods of `Saving`."""

        def prepare(client: Client, trainee: Trainee) -> tuple[Job, int]:
            saving = Saving(self._session, self._store, client, trainee)
            return partial(how, saving, request), len(repr(request))

        return self._queue(request, prepare)

    def _begin(self, run: Run, first_job: Job) -> Answer:
        """Start an adapter's life with the job that creates it."""
        client, request_id = self._clients.owner_of(run.id), f"{run.id}:0"
        if run.id not in client.trainees and not client.results.is_repeat(request_id):
            client.results.require_room(0)
            self._require_place(client)
            jobs = NumberedJobs(on_gap=partial(self._note_gap, run.id))
            trainee = client.trainees[run.id] = Trainee(run, jobs)
            creation = jobs.add(0, first_job)
            creation.add_done_callback(lambda _: jobs.close() if creation.exception() else None)
            client.results.add(request_id, creation)
            self._lives.add(life := asyncio.create_task(self._live(client, trainee)))
            life.add_done_callback(self._lives.discard)
        return types.UntypedAPIFuture(request_id=request_id, model_id=run.id)

    def _require_place(self, client: Client) -> None:
        config = self._offer.config
        if len(client.trainees) >= config.max_client_adapters:
            raise UserError(
                f"This client is training the {config.max_client_adapters} adapters of "
                "serve.max_client_adapters. Close it and open a new ServiceClient, or raise that."
            )
        if len(self._lives) >= config.max_adapters:
            raise UserError(
                f"The server is training the {config.max_adapters} adapters of "
                "serve.max_adapters. Close a ServiceClient to free its own, or raise it."
            )

    async def _live(self, client: Client, trainee: Trainee) -> None:
        log.info("Adapter %s begins, with rank %d.", trainee.run.id, trainee.run.rank)
        await trainee.jobs.run()
        del client.trainees[trainee.run.id]
        self._session.remove(trainee.run.id)
        if trainee.in_flight.saved:
            self._store.discard(trainee.in_flight.saved)
        log.info("Adapter %s has ended.", trainee.run.id)

    def _queue(self, request: Any, prepare: Prepare, if_refused: Amends | None = None) -> Answer:
        client = self._clients.owner_of(request.model_id)
        trainee, number = client.trainee(request.model_id), request.seq_id or 0
        if number < 1:
            raise UserError("A request for an adapter needs a seq_id of 1 or more.")
        request_id = f"{request.model_id}:{number}"
        trainee.last_request = time.time()
        if not trainee.jobs.has_had(number):
            try:
                client.results.require_room(0)
                job, size = prepare(client, trainee)
                client.results.require_room(size)
            except UserError as error:
                self._skip(trainee, number, if_refused, str(error))
                raise
            client.results.add(request_id, trainee.jobs.add(number, job), size)
        return types.UntypedAPIFuture(request_id=request_id, model_id=request.model_id)

    def _skip(self, trainee: Trainee, number: int, amends: Amends | None, why: str) -> None:
        """Use up the number of a refused request, as its client has."""

        async def skip() -> None:
            if amends:
                amends(trainee.run.id, why)

        # Past this, the number is left as a gap, which takes no memory.
        if len(trainee.jobs) < self._offer.config.max_queued + MOST_SKIPPED:
            trainee.jobs.add(number, skip)

    def _invalidate_gradient(self, model_id: str, why: str) -> None:
        self._session.invalidate_gradient(model_id, why)

    def _drop_gradient(self, model_id: str, why: str) -> None:
        """Take a step that fails. The passes after a refused step belong to the next one."""
        self._invalidate_gradient(model_id, why)
        self._session.optim_step(model_id, Adam(lr=0))

    def _note_gap(self, model_id: str, number: int) -> None:
        log.warning("warning: Request %d of adapter %s has not arrived.", number, model_id)
        why = f"The request with seq_id {number} has never arrived, and may have been a pass."
        self._invalidate_gradient(model_id, why)


def _model_id(request: types.CreateModelRequest | types.LoadWeightsRequest) -> str:
    if ":" in request.session_id or not 0 <= request.model_seq_id < 2**63:
        raise UserError("session_id or model_seq_id is not as the SDK makes them.")
    return f"{request.session_id}:train:{request.model_seq_id}"


def _require_adam(optimizer: types.OptimizerConfig | None) -> None:
    if optimizer and optimizer.type != "adamw":
        raise UserError(ONLY_ADAM.format(optimizer.type))


def _adam_of(given: types.OptimParams) -> Adam:
    if not isinstance(given, types.AdamParams):
        raise UserError(ONLY_ADAM.format(given.type))
    return Adam(
        lr=given.learning_rate,
        betas=(given.beta1, given.beta2),
        eps=given.eps,
        weight_decay=given.weight_decay,
        grad_clip=given.grad_clip_norm or math.inf,
    )
