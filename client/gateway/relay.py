"""One generation, from the request to its last byte: keep-alives, errors and cancellation."""

import asyncio
import itertools
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.encoding import gathered, pieces
from pyrite.client.gateway.errors import error_body, error_response
from pyrite.client.gateway.http_connection import PIECE_BYTES
from pyrite.client.gateway.memory.spool import Spool
from pyrite.client.gateway.protocols.reply import ProtocolReply
from pyrite.client.gateway.upstream import Exchange, Upstream
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Accepted, Delta, Done
from pyrite.shared.sizes import MiB, round_up

KEEP_ALIVE_SECONDS = 10.0
STEP = 64 << 10  # an answer's memory is booked in multiples of this
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for a proxy in front
]


class Relay(Response):
    """Holds the headers back until the request is accepted, so that a refusal is a real status."""

    def __init__(self, exchange: Exchange, reply: ProtocolReply[Any], service: Upstream) -> None:
        self._exchange, self._reply, self._service = exchange, reply, service
        self._streaming = self._gone = False
        # What has come from the service and has not been sent on yet.
        self._accepted: Accepted | None = None
        self._backlog = Spool()
        self._ending: Done | Exception | None = None
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._account, outcome = scope["state"]["account"], "ok"
        watchers = [self._watch_service(), self._watch_client(receive), self._watch_shutdown()]
        tasks = [asyncio.create_task(watcher) for watcher in watchers]
        try:
            await (self._send_stream(send) if self._reply.stream else self._send_whole(send))
        except ClientDisconnect:
            outcome = "cancelled"
        except PyriteError as error:
            outcome = error.code
            if not self._streaming:
                await error_response(scope["path"], error)(scope, receive, send)
            else:
                event = self._reply.fail(error_body(scope["path"], error))
                with suppress(ClientDisconnect):
                    await self._write(send, self._reply.frame(event), last=True)
        finally:
            for task in tasks:
                task.cancel()
            # A cancelled task lives on for a moment. The answer must not outlive its account.
            del self._reply, self._backlog
        self._service.metrics.count(scope["path"], outcome)

    async def _send_whole(self, send: Send) -> None:
        while not isinstance(event := await self._next(), Done):
            if isinstance(event, Delta):
                self._reply.keep(event)
        body = gathered(pieces(self._reply.whole(event)))
        first, headers = next(body), [(b"content-type", b"application/json")]
        if len(first) < PIECE_BYTES:
            headers.append((b"content-length", b"%d" % len(first)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._write(send, itertools.chain([first], body), last=True)

    async def _send_stream(self, send: Send) -> None:
        """The time to the next keep-alive runs from the last thing that the client was sent."""
        loop = asyncio.get_running_loop()
        event, due = None, loop.time() + KEEP_ALIVE_SECONDS
        while not isinstance(event, Done):
            event = None
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    event = await self._next()
            batch: list[Json] = []
            if not self._streaming:
                self._streaming, headers = True, list(STREAM_HEADERS)
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                prompt_tokens = event.prompt_tokens if isinstance(event, Accepted) else 0
                batch += self._reply.start(prompt_tokens)
            if isinstance(event, Delta):
                batch += self._reply.add(event)
            elif isinstance(event, Done):
                batch += self._reply.finish(event)
            elif event is None:
                batch.append(self._reply.keep_alive())
            if batch or isinstance(event, Accepted):
                await self._write(send, itertools.chain(*map(self._reply.frame, batch)))
                due = loop.time() + KEEP_ALIVE_SECONDS
        await self._write(send, [self._reply.trailer], last=True)

    async def _write(self, send: Send, data: Iterable[bytes], last: bool = False) -> None:
        for piece in gathered(data):
            if self._gone:
                raise ClientDisconnect
            more = len(piece) == PIECE_BYTES or not last
            await send({"type": "http.response.body", "body": piece, "more_body": more})
            if more:
                await asyncio.sleep(0)  # `send` lets others run only if this client lags

    async def _next(self) -> Accepted | Delta | Done:
        while not (event := self._accepted or self._backlog.take() or self._ending):
            self._news.clear()
            await self._news.wait()
        self._accepted = None
        if isinstance(event, Exception):
            raise event
        return event

    def _end(self, ending: Done | Exception) -> None:
        self._ending = self._ending or ending
        self._news.set()

    async def _watch_service(self) -> None:
        """Never waits for the client, since ZeroMQ would then queue the events with no limit."""
        began = time.monotonic()
        try:
            async with self._exchange.events(self._account, self._nbytes()) as events:
                async for event in events:
                    if isinstance(event, Accepted):
                        self._accepted = event
                    elif isinstance(event, Delta):
                        self._backlog.put(event)
                    elif isinstance(event, Done):
                        self._service.metrics.observe(event, time.monotonic() - began)
                        return self._end(event)
                    self._news.set()
                    await self._book()
        except Exception as error:
            self._end(error)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._gone = True
        self._end(ClientDisconnect())

    async def _watch_shutdown(self) -> None:
        await self._service.stopping.wait()
        self._end(PyriteError("The service is stopping. Start it and try again.", "unavailable"))

    def _nbytes(self) -> int:
        """With a step to spare, so that the next event is paid for before it comes."""
        held = self._exchange.echo_bytes + self._backlog.nbytes + self._reply.nbytes
        return round_up(held, STEP) + STEP

    async def _book(self) -> None:
        if (nbytes := Exchange.BYTES + self._nbytes()) > (most := self._account.ledger.most):
            raise PyriteError(
                f"The answer is over the {most // MiB} MiB that can be held for it. "
                "Stream it and read it as it comes, or ask for fewer logprobs."
            )
        await self._account.hold(nbytes)
