"""An HTTP connection, with a bound on each buffer that uvicorn would let grow."""

import asyncio
import re
import time
from typing import Any

import h11
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from pyrite.client.gateway.memory.accounts import SLOW_SECONDS, Account, Ledger
from pyrite.shared.errors import PyriteError

MAX_CONNECTIONS = 256
MAX_HEADERS = 100
PIECE_BYTES = 16 << 10  # read or written at once. h11 refuses a head that is still open after it.
CONNECTION_BYTES = 64 << 10  # its objects, and the head of a request before and after parsing
_BLANK_LINE = re.compile(rb"\n\r?\n")
_buffer = memoryview(bytearray(PIECE_BYTES))  # shared, since each read is copied out at once


class _Parser(h11.Connection):
    def next_event(self) -> Any:
        if self.their_state is h11.IDLE:
            # A header of three bytes would take a hundred times that once it was parsed.
            head = _BLANK_LINE.split(self.trailing_data[0], 1)[0]
            if head.count(b"\n") > MAX_HEADERS:
                raise h11.RemoteProtocolError("too many headers")
        return super().next_event()


class _ConnectionAccount(Account):
    """One that is open between requests is closed when its memory is wanted."""

    def __init__(self, ledger: Ledger, connection: "Connection") -> None:
        super().__init__(ledger)
        self._connection = connection

    @property
    def is_slow(self) -> bool:
        cycle, silence = self._connection.cycle, time.monotonic() - self._connection.heard
        return (not cycle or cycle.response_complete) and silence > 2 * SLOW_SECONDS


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, ledger: Ledger, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.conn = _Parser(h11.SERVER, PIECE_BYTES)
        self.account = _ConnectionAccount(ledger, self)
        self.heard = time.monotonic()
        self._admission: asyncio.Task[None] | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state = {"abort": transport.abort}  # uvicorn hands this to each request
        self.account.drop = transport.abort
        transport.set_write_buffer_limits(PIECE_BYTES)
        if len(self.connections) > MAX_CONNECTIONS:
            others: Any = self.connections
            quietest = min((each for each in others if each.is_idle), key=lambda each: each.heard)
            self.connections.discard(quietest)
            quietest.transport.abort()
        if not self.account.try_hold(CONNECTION_BYTES):
            transport.pause_reading()
            self._admission = self.loop.create_task(self._admit())

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        if self._admission:
            self._admission.cancel()
        self.account.close()

    def get_buffer(self, hint: int) -> memoryview:
        return _buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.heard = time.monotonic()
        self.data_received(bytes(_buffer[:nbytes]))
        # uvicorn reads on for each request of a pipeline, and so faster than it answers them.
        if self.flow.read_paused and len(self.conn.trailing_data[0]) > 2 * PIECE_BYTES:
            self.transport.abort()

    def on_response_complete(self) -> None:
        self.cycle.body = type(self.cycle.body)()  # what had come of a body that was refused
        self.heard = time.monotonic()
        super().on_response_complete()

    @property
    def is_idle(self) -> bool:
        """Whether it is the client that has the next move."""
        cycle = self.cycle
        return not cycle or cycle.response_complete or cycle.more_body or self.flow.write_paused

    async def _admit(self) -> None:
        try:
            await self.account.hold(CONNECTION_BYTES)
            self.transport.resume_reading()
        except PyriteError:
            self.transport.abort()


class Accounting:
    """Gives each request an account that lasts until its answer has been sent."""

    def __init__(self, app: ASGIApp, ledger: Ledger) -> None:
        self.app, self.ledger = app, ledger

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["state"]["account"] = account = Account(self.ledger)

        async def watched_send(message: Message) -> None:
            with account.awaiting_client(scope["state"]["abort"]):
                await send(message)
            account.moved(len(message.get("body", b"")))

        try:
            await self.app(scope, receive, watched_send)
        finally:
            account.close()
