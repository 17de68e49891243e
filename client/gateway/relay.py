"""One generation, from the request to its last byte: keep-alives, errors and cancellation."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from pyrite.client.gateway.decoding import Json
from pyrite.client.gateway.errors import error_body, error_response
from pyrite.client.gateway.metrics import Metrics
from pyrite.client.gateway.reply import Reply
from pyrite.client.gateway.service import Service
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Accepted, Delta, Done
from pyrite.shared.requests import Generate

KEEP_ALIVE_SECONDS = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for a proxy in front
]


class Relay(Response):
    """Holds the headers back until the request is accepted, so that a refusal is a real status."""

    def __init__(
        self, service: Service, metrics: Metrics, request: Generate, reply: Reply[Any], stream: bool
    ) -> None:
        self.service = service
        self.metrics = metrics
        self.request = request
        self.reply = reply
        self.stream = stream
        self.started = False
        self.outcome = "ok"
        self.inbox: asyncio.Queue[Accepted | Delta | Done | Exception] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        feeders = [self._follow_service(), self._watch_client(receive), self._watch_shutdown()]
        tasks = [asyncio.create_task(feeder) for feeder in feeders]
        try:
            if self.stream:
                await self._send_stream(scope, send)
            else:
                await JSONResponse(await self._collect())(scope, receive, send)
        except ClientDisconnect:
            self.outcome = "cancelled"
        except PyriteError as error:
            self.outcome = error.code
            await error_response(scope["path"], error)(scope, receive, send)
        finally:
            for task in tasks:
                task.cancel()
        self.metrics.count(scope["path"], self.outcome)

    async def _collect(self) -> Json:
        while True:
            event = await self._next()
            list(self._translate(event))
            if isinstance(event, Done):
                return self.reply.whole(event)

    async def _send_stream(self, scope: Scope, send: Send) -> None:
        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        opened = False
        try:
            async with aclosing(self._batches()) as batches:
                async for batch in batches:
                    if not opened:
                        start = {"status": 200, "headers": list(STREAM_HEADERS)}
                        await send({"type": "http.response.start", **start})
                        opened = True
                    await write(b"".join(map(self.reply.frame, batch)))
            await write(self.reply.trailer, more=False)
        except PyriteError as error:
            if not opened:
                raise
            self.outcome = error.code
            event = self.reply.fail(error_body(scope["path"], error))
            await write(self.reply.frame(event), more=False)

    async def _batches(self) -> AsyncGenerator[list[Json], None]:
        """What to send, as it comes. The clock runs from the last thing that the client got."""
        loop = asyncio.get_running_loop()
        event, due = None, loop.time() + KEEP_ALIVE_SECONDS
        while not isinstance(event, Done):
            try:
                async with asyncio.timeout_at(due):
                    event = await self._next()
                batch = list(self._translate(event))
                if not batch and not isinstance(event, Accepted):
                    continue
            except TimeoutError:
                batch = [*self._start(0), self.reply.keep_alive()]
            yield batch
            due = loop.time() + KEEP_ALIVE_SECONDS

    async def _next(self) -> Accepted | Delta | Done:
        event = await self.inbox.get()
        if isinstance(event, Exception):
            raise event
        return event

    def _translate(self, event: Accepted | Delta | Done) -> Iterable[Json]:
        if isinstance(event, Accepted):
            return self._start(event.prompt_tokens)
        return self.reply.add(event) if isinstance(event, Delta) else self.reply.finish(event)

    def _start(self, prompt_tokens: int) -> Iterable[Json]:
        started, self.started = self.started, True
        return () if started else self.reply.start(prompt_tokens)

    async def _follow_service(self) -> None:
        """Never waits for the client, so one that does not read holds up nobody else."""
        began = time.monotonic()
        try:
            async with self.service.events(self.request) as events:
                async for event in events:
                    if isinstance(event, Done):
                        self.metrics.observe(event, time.monotonic() - began)
                    if isinstance(event, Accepted | Delta | Done):
                        self.inbox.put_nowait(event)
        except Exception as error:
            self.inbox.put_nowait(error)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.inbox.put_nowait(ClientDisconnect())

    async def _watch_shutdown(self) -> None:
        await self.service.stopping.wait()
        message = "The service is stopping. Start it and try again."
        self.inbox.put_nowait(PyriteError(message, "unavailable"))
