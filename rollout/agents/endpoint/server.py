"""Serve all episodes of a replica on one port. A request's key says which episode it belongs to."""

import asyncio
import functools
import json
import logging
import secrets
import socket
import traceback
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

from config.errors import UserError
from config.schema import ROLLOUT
from rollout.agents.chat import Chat
from rollout.agents.conversation import Conversation
from rollout.agents.endpoint.anthropic_messages import ANTHROPIC_MESSAGES
from rollout.agents.endpoint.chat_completions import CHAT_COMPLETIONS
from rollout.agents.endpoint.dialect import Dialect, Json
from rollout.agents.endpoint.responses import RESPONSES
from rollout.agents.interface import MAX_REQUEST_BYTES, RefusedError, Reply

# A request may be paused for a whole update. Whitespace at this interval keeps its client from timing out.
KEEP_ALIVE_S = 2.0
NO_POSTED_REWARDS = (
    "The endpoint takes no rewards, since the model's shell inherits its key. A command gives "
    'rewards for turns in its last printed line, as "turn_rewards": [...], with one number for '
    "each reply."
)
Handler = Callable[[web.Request, Conversation, Dialect], Awaitable[web.StreamResponse]]


class UnknownKeyError(RefusedError):
    """The request's key opens no running episode."""

    status = 401


class UnknownPathError(RefusedError):
    """The endpoint has no API at the request's path."""

    status = 404


class TooLargeError(RefusedError):
    """The request's body is over the limit."""

    status = 413


@dataclass
class _Access:
    """What a key opens, and the handlers that are serving it."""

    conversation: Conversation
    handlers: set[asyncio.Task[object]] = field(default_factory=set)


class Endpoint:
    """The server. All of its methods run on the agents' event loop."""

    def __init__(self, host: str) -> None:
        try:
            self._socket = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise UserError(
                f"{ROLLOUT}.agent.host: cannot listen on {host} ({error.strerror}). Name this node, or 0.0.0.0."
            ) from None
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._socket.getsockname()[1]}"
        self._access: dict[str, _Access] = {}

    async def start(self) -> None:
        routes: list[tuple[str, str, Dialect, Handler]] = [
            ("POST", "chat/completions", CHAT_COMPLETIONS, _complete),
            ("POST", "responses", RESPONSES, _complete),
            ("POST", "messages", ANTHROPIC_MESSAGES, _complete),
            ("POST", "messages/count_tokens", ANTHROPIC_MESSAGES, _count_tokens),
            ("*", "rewards", CHAT_COMPLETIONS, _refuse_reward),
            ("GET", "models", CHAT_COMPLETIONS, _list_models),
            ("*", "{path:.*}", CHAT_COMPLETIONS, _refuse_path),
        ]
        app = web.Application(client_max_size=MAX_REQUEST_BYTES)
        for method, path, dialect, handler in routes:
            # Anthropic's client adds /v1 to a base URL, and OpenAI's does not. One URL serves both.
            for prefix in ("/v1/v1", "/v1", ""):
                app.router.add_route(method, f"{prefix}/{path}", functools.partial(self._handle, dialect, handler))
        silent = logging.Logger(__name__, logging.CRITICAL)  # The log of a malformed request would quote its key.
        self._runner = web.AppRunner(
            app, access_log=None, logger=silent, handler_cancellation=True, shutdown_timeout=0.1
        )
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    async def close(self) -> None:
        await self._runner.cleanup()

    @contextmanager
    def opened(self, conversation: Conversation) -> Iterator[str]:
        """Give a key that opens this conversation until the block ends. Requests that still run are then dropped."""
        key = f"sk-{secrets.token_hex(24)}"
        self._access[key] = _Access(conversation)
        try:
            yield key
        finally:
            for handler in self._access.pop(key).handlers:
                handler.cancel()

    async def _handle(self, dialect: Dialect, handler: Handler, request: web.Request) -> web.StreamResponse:
        keys = request.headers.get("X-Api-Key"), request.headers.get("Authorization", "").partition(" ")[2]
        if not (access := next((self._access[key] for key in keys if key in self._access), None)):
            return _refusal(dialect, UnknownKeyError("This API key opens no episode. A key ends with its episode."))
        task = asyncio.current_task()
        assert task
        access.handlers.add(task)
        try:
            with access.conversation.handling_request():
                return await handler(request, access.conversation, dialect)
        except RefusedError as error:
            return _refusal(dialect, error)
        except ConnectionError:  # The client has left.
            raise
        except Exception:  # This is a fault of Tandem's or of a plugin's, and an agent might swallow the status 500.
            access.conversation.trace.failure = traceback.format_exc().rstrip()
            raise
        finally:
            access.handlers.discard(task)


def _refusal(dialect: Dialect, error: RefusedError) -> web.Response:
    return web.json_response(dialect.error(error), status=error.status)


async def _body(request: web.Request) -> Json:
    too_large = TooLargeError(f"A request may have {MAX_REQUEST_BYTES:,} bytes.")
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise too_large
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"The request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise RefusedError("The request must be a JSON object.")
    return body


def _chat(dialect: Dialect, body: Json) -> Chat:
    try:
        return dialect.read(body)
    except KeyError as error:
        raise RefusedError(f"The request lacks the field {error}.") from None
    except (TypeError, AttributeError, IndexError, RecursionError) as error:
        raise RefusedError(f"A field of the request is empty or has the wrong type: {error}") from None


async def _complete(request: web.Request, conversation: Conversation, dialect: Dialect) -> web.StreamResponse:
    body = await _body(request)
    chat, is_stream = _chat(dialect, body), bool(body.get("stream"))
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream" if is_stream else "application/json"})
    answer = asyncio.ensure_future(conversation.complete(chat))
    try:
        # A refusal comes at once, so after the first wait the status is known.
        while not (await asyncio.wait([answer], timeout=KEEP_ALIVE_S))[0]:
            await response.prepare(request)
            await response.write(b": waiting\n\n" if is_stream else b" ")
    finally:
        answer.cancel()
    reply = answer.result()
    _count_calls(conversation, chat, reply)
    result = dialect.write(body, reply)
    text = "".join(dialect.events(body, result)) if is_stream else json.dumps(result)
    if not response.prepared:
        return web.Response(body=text.encode(), headers=response.headers)
    await response.write_eof(text.encode())
    return response


def _count_calls(conversation: Conversation, chat: Chat, reply: Reply) -> None:
    names, trace = [tool["function"]["name"] for tool in chat.tools], conversation.trace
    for call in reply.tool_calls if names else ():
        trace.tool_rewards.append(0.0)
        if problem := call.problem(names):
            trace.faults[problem[1]] += 1


async def _count_tokens(request: web.Request, conversation: Conversation, dialect: Dialect) -> web.Response:
    return web.json_response({"input_tokens": conversation.count_tokens(_chat(dialect, await _body(request)))})


async def _refuse_reward(_: web.Request, conversation: Conversation, __: Dialect) -> web.Response:
    conversation.trace.note(NO_POSTED_REWARDS)
    raise UnknownPathError(NO_POSTED_REWARDS)


async def _list_models(*_: object) -> web.Response:
    model = {"id": "policy", "object": "model", "created": 0, "owned_by": "tandem"}
    return web.json_response({"object": "list", "data": [model]})


async def _refuse_path(request: web.Request, *_: object) -> web.Response:
    offered = "/v1/chat/completions, /v1/responses and /v1/messages"
    raise UnknownPathError(f"{request.method} {request.path:.100} is not offered. The model answers at {offered}.")
