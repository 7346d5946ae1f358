"""The routes of the protocol, and the parts that answer them."""

import hashlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiohttp import web
from tinker import types
from tinker.proto import tinker_public_pb2 as pb

from config.errors import UserError
from trainer.serve.access import Key
from trainer.serve.catalog import Catalog, Page, moment
from trainer.serve.clients import Clients, checked_metadata
from trainer.serve.datums import MOST_DATUMS
from trainer.serve.offer import Offer
from trainer.serve.results import Answer, Reply
from trainer.serve.sampling import SamplingRequests
from trainer.serve.saving import Saving
from trainer.serve.store import TRAINING, NotFoundError, Store
from trainer.serve.training import Training
from trainer.serve.wire import (
    DOWNLOAD,
    Handler,
    field_of,
    guard,
    message_of,
    number_of,
    refusal,
    respond,
)
from trainer.session.session import Session

API = "/api/v1"
CHECKPOINT = API + "/training_runs/{run}/checkpoints/{kind}/{name}"
HELD_POLL_S = 30.0
"""The SDK gives up on a poll after 45 seconds."""
LINK_LIFE_S = 3600
LARGEST_CHUNK_BYTES = 5_000_000


class Routes:
    """The server's application."""

    def __init__(self, session: Session, store: Store, key: Key) -> None:
        offer = Offer.of(session)
        self.clients = Clients(offer.config, store)
        self._max_request_mb = offer.config.max_request_mb
        self._key = key
        self._training = Training(session, offer, store, self.clients)
        self._sampling = SamplingRequests(session, offer, store, self.clients)
        self._catalog = Catalog(offer, store, self.clients)

    def application(self) -> web.Application:
        application = web.Application(
            middlewares=[guard(self._key, self._max_request_mb)],
            client_max_size=max(1, int(self._max_request_mb * 1e6)),
        )
        application.add_routes([*self._of_clients(), *self._of_work(), *self._of_catalog()])
        return application

    def _of_clients(self) -> list[web.RouteDef]:
        flags = types.ClientConfigResponse(
            # With requests in their order, a missing one can soon be given up on.
            parallel_fwdbwd_chunks=False,
            fwdbwd_max_chunk_len=MOST_DATUMS,
            # The SDK's count leaves out the names and the spans.
            fwdbwd_max_chunk_bytes_count=min(LARGEST_CHUNK_BYTES, int(self._max_request_mb * 5e5)),
        )
        dynamic_flags = types.ClientDynamicConfigResponse(sample_cancel_enabled=True)
        return [
            web.get(f"{API}/healthz", _always(types.HealthResponse(status="ok"))),
            web.post(f"{API}/client/config", _always(flags)),
            web.post(f"{API}/client/dynamic_config", _always(dynamic_flags)),
            web.post(f"{API}/telemetry", _always(types.TelemetryResponse(status="accepted"))),
            _post("create_session", types.CreateSessionRequest, self._open),
            web.post(f"{API}/session_heartbeat", self._heartbeat),
            web.post(API + "/sessions/{id}/finish", _answering(self._finish)),
            web.post(f"{API}/retrieve_future", self._poll),
            web.post(f"{API}/cancel_future", self._cancel),
        ]

    def _of_work(self) -> list[web.RouteDef]:
        training, sampling = self._training, self._sampling
        saves: dict[str, tuple[Any, Any]] = {
            "save_weights": (types.SaveWeightsRequest, Saving.state),
            "save_weights_for_sampler": (types.SaveWeightsForSamplerRequest, Saving.for_sampler),
            "save_weights_external": (types.SaveWeightsExternalRequest, Saving.for_export),
        }
        return [
            _post("create_model", types.CreateModelRequest, training.create),
            _post("load_weights", types.LoadWeightsRequest, training.load),
            _post("get_info", types.GetInfoRequest, training.describe),
            _post("forward_backward", pb.ForwardBackwardRequest, training.forward_backward),
            _post("optim_step", types.OptimStepRequest, training.optim_step),
            *(
                _post(path, kind, partial(training.save, how))
                for path, (kind, how) in saves.items()
            ),
            _post("create_sampling_session", types.CreateSamplingSessionRequest, sampling.create),
            _get("samplers/{id}", sampling.describe),
            web.post(f"{API}/asample", self._sample),
        ]

    def _of_catalog(self) -> list[web.RouteDef]:
        catalog = self._catalog
        delete = _answering(lambda request: catalog.delete(_tinker_path(request)))
        return [
            _get("get_server_capabilities", catalog.capabilities),
            _get_page("sessions", catalog.sessions),
            _get("sessions/{id}", catalog.session),
            _get_page("training_runs", catalog.runs),
            _get("training_runs/{run}", catalog.run),
            _get("training_runs/{run}/checkpoints", catalog.checkpoints_of),
            _get_page("checkpoints", catalog.checkpoints),
            web.post(f"{API}/weights_info", self._weights_info),
            web.delete(CHECKPOINT, delete),
            web.delete(API + "/training_runs/{run}/checkpoints/{name}", delete),
            web.put(f"{CHECKPOINT}/ttl", self._set_ttl),
            web.get(f"{CHECKPOINT}/external_weights_urls", _answering(self._links)),
            web.get("/download/{run}/{kind}/{name}/{file}", self._download, name=DOWNLOAD),
        ]

    def _open(self, request: types.CreateSessionRequest) -> Answer:
        client = self.clients.add(checked_metadata(request.user_metadata))
        return types.CreateSessionResponse(session_id=client.id)

    async def _heartbeat(self, request: web.Request) -> web.Response:
        message = await message_of(request, types.SessionHeartbeatRequest)
        try:
            self.clients.owner_of(message.session_id)
        except NotFoundError as error:
            return refusal(410, str(error))  # This status ends the heartbeats.
        return respond(types.SessionHeartbeatResponse())

    def _finish(self, request: web.Request) -> None:
        if client := self.clients.open.get(request.match_info["id"]):
            self.clients.close(client, "This client has been closed")

    async def _poll(self, request: web.Request) -> web.Response:
        request_id = (await message_of(request, types.FutureRetrieveRequest)).request_id
        try:
            reply = await self.clients.owner_of(request_id).results.poll(request_id, HELD_POLL_S)
        except UserError as error:
            reply = Reply.of_error(error)
        if reply is None:
            return web.json_response({"queue_state": "active"}, status=408)
        return respond(reply)

    async def _cancel(self, request: web.Request) -> web.Response:
        request_id = await field_of(request, "request_id", str)
        self.clients.owner_of(request_id).results.cancel(request_id)
        return respond(None)

    async def _sample(self, request: web.Request) -> web.Response:
        message = await message_of(request, types.SampleRequest)
        digest = hashlib.sha256(await request.read()).digest()
        return respond(self._sampling.sample(message, digest))

    async def _weights_info(self, request: web.Request) -> web.Response:
        return respond(self._catalog.weights_info(await field_of(request, "tinker_path", str)))

    async def _set_ttl(self, request: web.Request) -> web.Response:
        seconds = await field_of(request, "ttl_seconds", int | None)
        self._catalog.set_ttl(_tinker_path(request), seconds)
        return respond(None)

    def _links(self, request: web.Request) -> Answer:
        """Return a signed link for each file of an export. A download sends no key."""
        path, expires = _tinker_path(request), int(time.time()) + LINK_LIFE_S
        is_behind_tls = request.headers.get("X-Forwarded-Proto") == "https"
        origin = request.url.origin().with_scheme("https" if is_behind_tls else "http")
        urls = {}
        for name in self._catalog.exported_files(path):
            link = request.app.router[DOWNLOAD].url_for(**request.match_info, file=name)
            signature = self._key.signature(f"{path}/{name}", expires)
            urls[name] = str(origin.join(link).with_query(expires=expires, signature=signature))
        return types.ExternalWeightsUrlsResponse(urls=urls, expires=moment(expires))

    async def _download(self, request: web.Request) -> web.StreamResponse:
        path, name = _tinker_path(request), request.match_info["file"]
        expires, signature = number_of(request, "expires", 0), request.query.get("signature", "")
        if not self._key.has_signed(f"{path}/{name}", expires, signature):
            return refusal(403, "The link is wrong or has expired. Ask for a new one.")
        if not (file := self._catalog.exported_files(path).get(name)):
            raise NotFoundError("The export has been replaced. Ask for a new link.")
        return web.FileResponse(file)


def _tinker_path(request: web.Request) -> str:
    parts = request.match_info
    return f"tinker://{parts['run']}/{parts.get('kind', TRAINING)}/{parts['name']}"


def _answering(answer: Callable[[web.Request], Answer | None]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return respond(answer(request))

    return handle


def _always(answer: Answer) -> Handler:
    return _answering(lambda _: answer)


def _post(path: str, kind: type[Answer], answer: Callable[[Any], Answer]) -> web.RouteDef:
    async def handle(request: web.Request) -> web.Response:
        return respond(answer(await message_of(request, kind)))

    return web.post(f"{API}/{path}", handle)


def _get(path: str, answer: Callable[..., Answer]) -> web.RouteDef:
    """Return a route whose answer takes the variable parts of the path."""
    return web.get(f"{API}/{path}", _answering(lambda got: answer(*got.match_info.values())))


def _get_page(path: str, answer: Callable[[Page], Answer]) -> web.RouteDef:
    def of_page(request: web.Request) -> Answer:
        return answer(Page(number_of(request, "limit", 100), number_of(request, "offset", 0)))

    return web.get(f"{API}/{path}", _answering(of_page))
