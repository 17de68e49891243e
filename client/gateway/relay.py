"""One generation, from the request to its last byte: keep-alives, errors and cancellation."""

import asyncio
import itertools
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyrite.client.gateway.connection import PIECE_BYTES
from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import gathered, pieces
from pyrite.client.gateway.errors import error_body, error_response
from pyrite.client.gateway.generation import Generation
from pyrite.client.gateway.metrics import Metrics
from pyrite.client.gateway.protocols.reply import ProtocolReply
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Accepted, Delta, Done

KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for a proxy in front
]


class Relay(Response):
    """Holds the headers back until the request is accepted, so that a refusal is a real status."""

    def __init__(self, generation: Generation, metrics: Metrics, stopping: asyncio.Event) -> None:
        self.generation = generation
        self.reply: ProtocolReply[Any] = generation.reply
        self.metrics = metrics
        self.stopping = stopping
        self.started = self.gone = False
        self.outcome = "ok"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        following = self.generation.follow(self.metrics)
        feeders = [following, self._watch_client(receive), self._watch_shutdown()]
        tasks = [asyncio.create_task(feeder) for feeder in feeders]
        try:
            await (self._send_stream(scope, send) if self.reply.stream else self._send_whole(send))
        except ClientDisconnect:
            self.outcome = "cancelled"
        except PyriteError as error:
            self.outcome = error.code
            await error_response(scope["path"], error)(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
            self.generation.close()
            del self.generation, self.reply  # so that they are gone when their account is closed
        self.metrics.count(scope["path"], self.outcome)

    async def _send_whole(self, send: Send) -> None:
        while not isinstance(event := await self.generation.next(), Done):
            if isinstance(event, Delta):
                self.reply.keep(event)
        body = gathered(pieces(self.reply.whole(event)))
        first, headers = next(body), [(b"content-type", b"application/json")]
        if len(first) < PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, itertools.chain([first], body), last=True)

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        opened, ending = False, [self.reply.trailer]
        try:
            async with aclosing(self._batches()) as batches:
                async for batch in batches:
                    if not opened:
                        start = {"status": 200, "headers": list(STREAM_HEADERS)}
                        await send({"type": "http.response.start", **start})
                        opened = True
                    await self._write(send, itertools.chain(*map(self.reply.frame, batch)))
        except PyriteError as error:
            if not opened:
                raise
            self.outcome = error.code
            event = self.reply.fail(error_body(scope["path"], error))
            return await self._write(send, self.reply.frame(event), last=True)
        await self._write(send, ending, last=True)

    async def _write(self, send: Send, data: Iterable[bytes], last: bool = False) -> None:
        for piece in gathered(data):
            if self.gone:
                raise ClientDisconnect
            more = len(piece) == PIECE_BYTES or not last
            await send({"type": "http.response.body", "body": piece, "more_body": more})
            if more:
                await asyncio.sleep(0)  # `send` lets others run only if this client lags

    async def _batches(self) -> AsyncGenerator[list[Json], None]:
        """What to send, as it comes. The clock runs from the last thing that the client got."""
        loop = asyncio.get_running_loop()
        event, due = None, loop.time() + KEEP_ALIVE_SECONDS
        while not isinstance(event, Done):
            try:
                async with asyncio.timeout_at(due):
                    event = await self.generation.next()
                batch = list(self._translate(event))
                if not batch and not isinstance(event, Accepted):
                    continue
            except TimeoutError:
                batch = [*self._start(0), self.reply.keep_alive()]
            yield batch
            due = loop.time() + KEEP_ALIVE_SECONDS

    def _translate(self, event: Accepted | Delta | Done) -> Iterable[Json]:
        if isinstance(event, Accepted):
            return self._start(event.prompt_tokens)
        return self.reply.add(event) if isinstance(event, Delta) else self.reply.finish(event)

    def _start(self, prompt_tokens: int) -> Iterable[Json]:
        started, self.started = self.started, True
        return () if started else self.reply.start(prompt_tokens)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.gone = True
        self.generation.end(ClientDisconnect())

    async def _watch_shutdown(self) -> None:
        await self.stopping.wait()
        message = "The service is stopping. Start it and try again."
        self.generation.end(PyriteError(message, "unavailable"))
