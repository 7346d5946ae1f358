"""What all routes share: the key, the limit on a body, and errors that the SDK does not retry."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

import tinker
from aiohttp import web
from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from config.errors import UserError
from trainer.serve.access import KEY_VARIABLE, Key
from trainer.serve.results import Answer, Reply, explained
from trainer.serve.store import NotFoundError

DOWNLOAD = "download"
"""The name of the one route that takes a signature in place of the key."""
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def guard(key: Key, max_request_mb: float) -> Any:
    """Return the middleware. No body is read before the key has been checked."""

    @web.middleware
    async def guarded(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_signed = request.match_info.route.name == DOWNLOAD
        if not (is_signed or key.matches(request.headers.get("X-API-Key", ""))):
            return refusal(401, f"The key is wrong. Set {KEY_VARIABLE} to this server's key.")
        try:
            return await handler(request)
        except NotFoundError as error:
            return refusal(404, explained(error))
        except UserError as error:
            return refusal(400, explained(error))
        except web.HTTPRequestEntityTooLarge:
            limit = f"the {max_request_mb:g} MB of serve.max_request_mb"
            return refusal(413, f"The request is larger than {limit}. Send less, or raise it.")
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
            route = f"{request.method} {request.path!a:.200}"
            return refusal(404, f"Tandem's server does not have {route}. See docs/serve.md.")
        except (ConnectionError, web.RequestPayloadError):
            return refusal(400, "The request's body has not arrived whole.")
        except Exception as error:
            # After a status of 500 or more, the SDK would send the request again and again.
            return refusal(422, explained(error))

    return guarded


def refusal(status: int, message: str) -> web.Response:
    return web.json_response({"detail": message}, status=status)


def respond(answer: Answer | Reply | None) -> web.Response:
    if answer is None:
        return web.Response(status=204)
    reply = answer if isinstance(answer, Reply) else Reply.of(answer)
    return web.Response(body=reply.body, content_type=reply.content_type)


async def message_of(request: web.Request, kind: Any) -> Any:
    """Return a request's body as one of the SDK's messages."""
    body = await request.read()
    try:
        is_json = issubclass(kind, BaseModel)
        return kind.model_validate_json(body) if is_json else kind.FromString(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        cause = f"{'.'.join(map(str, first['loc'])):.100}: {first['msg']:.200}"
    except DecodeError:
        cause = "it is not protobuf"
    raise UserError(
        f"The request is no {kind.__name__} of tinker {tinker.__version__}, which the server has "
        f"({cause}). Use the same version on both sides."
    )


async def field_of(request: web.Request, name: str, kind: Any) -> Any:
    """Return the one field of a body for which the SDK has no class."""
    try:
        value = json.loads(await request.read())[name]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"The request must be JSON with the field {name}.") from None
    if not isinstance(value, kind):
        raise UserError(f"{name} cannot be {value!r:.60}.")
    return value


def number_of(request: web.Request, name: str, default: int) -> int:
    text = request.query.get(name, str(default))
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise UserError(f"{name} must be a whole number of at least 0.")
    return int(text)
