"""Send the response to one request: as a stream while it is sampled, or whole at its end."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from aiohttp import web

from rollout.chat.conversation import Conversation
from rollout.chat.draft import Draft
from rollout.chat.interface import RefusedError, Reply
from rollout.chat.request import Chat
from rollout.chat.streaming import ReplyStream
from rollout.endpoint.dialect import Dialect

# A request may be paused for a whole update. Something sent at this interval keeps its client
# waiting.
KEEP_ALIVE_S = 2.0
# One process serves hundreds of streams. So each rests this many times as long as it has computed.
REST_FACTOR, LONGEST_REST_S = 200, 0.5


class Responder:
    """One response.

    Its status is sent with its first content, so until then it can be a refusal.
    """

    def __init__(self, request: web.Request, dialect: Dialect, chat: Chat) -> None:
        self._request = request
        self._dialect = dialect
        self._chat = chat
        self._is_stream = bool(dialect.body.get("stream"))
        kind = "text/event-stream" if self._is_stream else "application/json"
        self.response = web.StreamResponse(
            headers={"Content-Type": kind, "Cache-Control": "no-cache"}
        )
        self._streams: list[ReplyStream] = []
        self._prompt_tokens, self._written_at = 0, time.monotonic()
        self._has_news = asyncio.Event()

    async def wait_for(self, conversation: Conversation) -> list[Reply]:
        """Have the replies sampled, and meanwhile send what there is of them."""
        answer = asyncio.create_task(
            conversation.choices(self._chat, self._on_tokens if self._is_stream else None)
        )
        # The loop below then wakes for the end as it does for new tokens.
        answer.add_done_callback(lambda _: self._has_news.set())
        try:
            while not answer.done():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._written_at + KEEP_ALIVE_S - time.monotonic()):
                        await self._has_news.wait()
                self._has_news.clear()
                if not answer.done():
                    rest_s = min(REST_FACTOR * await self._send_news(), LONGEST_REST_S)
                    await asyncio.wait([answer], timeout=rest_s)
        finally:
            # If the client has left, this takes its request out of the engine.
            answer.cancel()
        return answer.result()

    async def finish(self, replies: list[Reply]) -> web.StreamResponse:
        if not self._is_stream:
            return await self._end([json.dumps(self._dialect.write(replies))])
        return await self._end(self._last_events(replies))

    async def fail(self, refusal: RefusedError) -> web.StreamResponse:
        """End a response whose status has been sent."""
        dialect = self._dialect
        return await self._end(
            dialect.fail(refusal) if self._is_stream else [json.dumps(dialect.error(refusal))]
        )

    def _on_tokens(self, draft: Draft) -> None:
        # Each choice is announced once, in their order, before it has any token.
        if draft.index == len(self._streams):
            self._streams.append(ReplyStream(draft))
            self._prompt_tokens = len(draft.reader.request.prompt_ids)
        else:
            self._has_news.set()

    async def _send_news(self) -> float:
        """Send what has been sampled, or else a sign of life.

        Return the time of the computation.
        """
        # Unlike the wall clock, this leaves out the time in which other processes had the core.
        start = time.thread_time()
        changes = [
            (index, delta)
            for index, stream in enumerate(self._streams)
            for delta in stream.changes()
        ]
        is_due = time.monotonic() >= self._written_at + KEEP_ALIVE_S
        events = [
            *(self._beginning() if changes or is_due else ()),
            *(one for change in changes for one in self._dialect.change(*change)),
        ]
        if is_due and not events:
            # JSON may begin with spaces, so they keep a client without a stream waiting.
            events = list(self._dialect.keep_alive()) if self._is_stream else [" "]
        cost_s = time.thread_time() - start
        if events:
            await self.response.prepare(self._request)
            await self.response.write("".join(events).encode())
            self._written_at = time.monotonic()
        return cost_s

    def _beginning(self) -> Iterator[str]:
        if self._is_stream and not self.response.prepared:
            yield from self._dialect.begin(self._prompt_tokens, self._chat.n)

    def _last_events(self, replies: list[Reply]) -> Iterator[str]:
        yield from self._beginning()
        for index, (stream, reply) in enumerate(zip(self._streams, replies, strict=True)):
            for delta in stream.rest(reply):
                yield from self._dialect.change(index, delta)
        yield from self._dialect.end(replies)

    async def _end(self, texts: Iterable[str]) -> web.StreamResponse:
        data = "".join(texts).encode()
        # Nothing has been sent yet, so it can go out in one piece, with its length.
        if not self.response.prepared:
            return web.Response(body=data, headers=self.response.headers)
        await self.response.write_eof(data)
        return self.response
