"""Serve all episodes of a replica on one port. A request's key says which episode it belongs to."""

import asyncio
import functools
import json
import logging
import secrets
import socket
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from config.errors import UserError, first_line
from config.schema import ROLLOUT
from rollout.chat.conversation import Conversation
from rollout.chat.interface import MAX_REQUEST_BYTES, RefusedError, Reply
from rollout.chat.request import MAX_NESTING, Chat, is_nested_deeper
from rollout.endpoint.anthropic_messages import AnthropicMessages
from rollout.endpoint.chat_completions import ChatCompletions
from rollout.endpoint.dialect import Dialect, Json
from rollout.endpoint.responder import Responder
from rollout.endpoint.responses import Responses
from rollout.endpoint.stored_items import StoredItems


@dataclass
class _Access:
    """What a key opens, and the handlers that are serving it."""

    conversation: Conversation
    handlers: set[asyncio.Task[object]] = field(default_factory=set)
    stored: StoredItems = field(default_factory=StoredItems)


@dataclass
class _Call:
    """One request that has a valid key."""

    request: web.Request
    access: _Access
    dialect: type[Dialect]
    responder: Responder | None = None


Handler = Callable[[_Call], Awaitable[web.StreamResponse]]


class Endpoint:
    """The server. All of its methods run on the agents' event loop."""

    def __init__(self, host: str) -> None:
        try:
            self._socket = socket.create_server(
                (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
            )
        except OSError as error:
            raise UserError(
                f"{ROLLOUT}.agent.host: cannot listen on {host} ({error.strerror}). Name this "
                "node, or 0.0.0.0."
            ) from None
        name = f"[{host}]" if ":" in host else host
        if host in ("0.0.0.0", "::"):
            name = socket.gethostname()
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"
        self._access: dict[str, _Access] = {}

    async def start(self) -> None:
        routes: list[tuple[str, str, type[Dialect], Handler]] = [
            ("POST", "chat/completions", ChatCompletions, _complete),
            ("POST", "responses", Responses, _complete),
            ("POST", "responses/input_tokens", Responses, _count_tokens),
            ("POST", "messages", AnthropicMessages, _complete),
            ("POST", "messages/count_tokens", AnthropicMessages, _count_tokens),
            ("*", "rewards", ChatCompletions, _refuse_reward),
            ("GET", "models", ChatCompletions, _describe_models),
            ("GET", "models/{name:.+}", ChatCompletions, _describe_models),
            ("*", "{path:.*}", ChatCompletions, _refuse_path),
        ]
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        for method, path, dialect, handler in routes:
            # Anthropic's client adds /v1 to a base URL, and OpenAI's does not. One URL serves both.
            for prefix in ("/v1/v1", "/v1", ""):
                app.router.add_route(
                    method, f"{prefix}/{path}", functools.partial(self._handle, dialect, handler)
                )
        # The log of a malformed request would quote its key.
        silent = logging.Logger(__name__, logging.CRITICAL)
        # With `handler_cancellation`, a client that leaves ends the sampling of its reply.
        self._runner = web.AppRunner(
            app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @asynccontextmanager
    async def serving(self, listener: socket.socket) -> AsyncIterator[None]:
        """Answer on one more socket, such as one in a sandbox's network, until the block ends."""
        assert self._runner.server
        server = await asyncio.get_running_loop().create_server(self._runner.server, sock=listener)
        try:
            yield
        finally:
            server.close()

    @contextmanager
    def opened(self, conversation: Conversation) -> Iterator[str]:
        """Give a key that opens this conversation until the block ends.

        Requests that still run are then dropped.
        """
        key = f"sk-{secrets.token_hex(24)}"
        self._access[key] = _Access(conversation)
        try:
            yield key
        finally:
            for handler in self._access.pop(key).handlers:
                handler.cancel()

    async def _handle(
        self, dialect: type[Dialect], handler: Handler, request: web.Request
    ) -> web.StreamResponse:
        keys = (
            request.headers.get("X-Api-Key"),
            request.headers.get("Authorization", "").partition(" ")[2],
        )
        if not (access := next((self._access[key] for key in keys if key in self._access), None)):
            cause = "This API key opens no episode. A key ends with its episode."
            return _refusal(dialect, RefusedError(cause, status=401))
        task = asyncio.current_task()
        assert task
        # The end of the episode cancels the handlers that are listed here.
        access.handlers.add(task)
        call = _Call(request, access, dialect)
        try:
            with access.conversation.handling_request():
                return await handler(call)
        except RefusedError as error:
            if call.responder and call.responder.response.prepared:
                return await call.responder.fail(error)
            return _refusal(dialect, error)
        except ConnectionError:  # The client has left.
            raise
        except Exception:
            # This is a fault of Tandem's or of a plugin's, and an agent might swallow the status
            # 500.
            access.conversation.trace.note_outage(traceback.format_exc().rstrip())
            raise
        finally:
            access.handlers.discard(task)


def _refusal(dialect: type[Dialect], error: RefusedError) -> web.Response:
    headers = {"Retry-After": "1"} if error.status == 429 else None
    return web.json_response(dialect.error(error), status=error.status, headers=headers)


async def _body(request: web.Request) -> Json:
    too_large = RefusedError(f"A request may have {MAX_REQUEST_BYTES:,} bytes.", status=413)
    # A declared size is refused unread. aiohttp counts the bytes of a body that declares none.
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    # The client has left, and needs no refusal.
    except ConnectionError:
        raise
    except Exception as error:  # Its encoding may be broken too, and each layer has its own error.
        raise RefusedError(f"The request is not JSON: {first_line(error)}") from None
    if not isinstance(body, dict):
        raise RefusedError("The request must be a JSON object.")
    if is_nested_deeper(body, MAX_NESTING):
        raise RefusedError(f"The request is nested more than {MAX_NESTING} deep.")
    return body


async def _read(call: _Call) -> tuple[Dialect, Chat]:
    """Translate a request. Whatever goes wrong here is the sender's fault, and so no outage."""
    dialect = call.dialect(
        await _body(call.request), call.access.stored, call.access.conversation.note
    )
    try:
        return dialect, dialect.read()
    except KeyError as error:
        raise RefusedError(f"The request lacks the field {error!s:.60}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, RecursionError) as error:
        raise RefusedError(
            f"A field of the request is empty or has the wrong type: {error!s:.200}"
        ) from None


async def _complete(call: _Call) -> web.StreamResponse:
    (dialect, chat), conversation = await _read(call), call.access.conversation
    call.responder = Responder(call.request, dialect, chat)
    replies = await call.responder.wait_for(conversation)
    for reply in replies:
        _count_calls(conversation, chat, reply)
    return await call.responder.finish(replies)


def _count_calls(conversation: Conversation, chat: Chat, reply: Reply) -> None:
    names, trace = [tool["function"]["name"] for tool in chat.tools], conversation.trace
    for call in reply.tool_calls if names else ():
        trace.tool_rewards.append(0.0)
        if problem := call.problem(names):
            trace.faults[problem[1]] += 1


async def _count_tokens(call: _Call) -> web.Response:
    """Answer with the fields of both OpenAI and Anthropic."""
    _, chat = await _read(call)
    count = call.access.conversation.count_tokens(chat)
    return web.json_response({"object": "response.input_tokens", "input_tokens": count})


async def _refuse_reward(call: _Call) -> web.Response:
    """Tell the run too, since a command that ignores the status would lose its rewards unseen."""
    text = (
        "The endpoint takes no rewards, since the model's shell inherits its key. A command gives "
        'rewards for turns in its last printed line, as "turn_rewards": [...], with one number for '
        "each reply."
    )
    call.access.conversation.trace.note(text)
    raise RefusedError(text, status=404)


async def _describe_models(call: _Call) -> web.Response:
    """Describe the named model, or list the policy, with the fields of OpenAI and Anthropic."""
    name = call.request.match_info.get("name", "policy")
    anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    model = {"id": name, "object": "model", "created": 0, "owned_by": "tandem"} | anthropic
    listing = {"object": "list", "data": [model], "has_more": False}
    return web.json_response(model if call.request.match_info else listing)


async def _refuse_path(call: _Call) -> web.Response:
    raise RefusedError(
        f"{call.request.method} {call.request.path:.100} is not offered. The model answers at "
        "/v1/chat/completions, /v1/responses and /v1/messages.",
        status=404,
    )
