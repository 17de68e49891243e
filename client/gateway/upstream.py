"""The gateway's view of the daemon."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import PurePath

from pyrite.client.connection import Answer, astream, too_long
from pyrite.client.gateway.memory.accounts import Account, Ledger
from pyrite.client.gateway.memory.estimates import size_of
from pyrite.client.gateway.metrics import Metrics
from pyrite.shared.events import Tokens
from pyrite.shared.protocol.status import Status
from pyrite.shared.protocol.upload import MAX_REQUEST_BYTES
from pyrite.shared.requests import Generate, GetStatus, Request
from pyrite.shared.service.home import Home
from pyrite.shared.sizes import MiB

COUNTED_TOKENS = 131_072  # a worker counts this many, or a context's worth if that is more
FRAME_BYTES, DECODED_BYTES = 5, 48  # for each token


class Exchange:
    """A request to the daemon. Once that is encoded, nothing in the gateway refers to it."""

    BYTES = 320 << 10  # its ZeroMQ sockets, and the buffers on the way to the client

    def __init__(self, request: Request, home: Home) -> None:
        self.size = size_of(request)
        if self.size > MAX_REQUEST_BYTES:
            raise too_long()
        # An echo brings the prompt back in one event, and its scores many tokens at a time.
        echo = isinstance(request, Generate) and request.echo
        self.echo_bytes = 8 * self.size + MiB // 2 if echo else 0
        self._events = astream(request, home)

    @asynccontextmanager
    async def events(
        self, account: Account, answer_bytes: int
    ) -> AsyncIterator[AsyncGenerator[Answer, None]]:
        """Iterate at once. Leaving the context cancels the request."""
        # The frame, and ZeroMQ's copy of it, may last until the first event.
        nbytes = min(self.BYTES + 2 * self.size + answer_bytes, account.ledger.most)
        async with aclosing(self._events) as events:
            await account.hold(max(account.nbytes, nbytes))
            account.lane, account.waited = 0, 0.0
            # By the loop's next turn the request is encoded, and its objects have been freed.
            asyncio.get_running_loop().call_soon(account.shrink, nbytes)
            yield events


class Upstream:
    def __init__(self, home: Home, ledger: Ledger) -> None:
        self.home = home
        self.metrics = Metrics()
        self.stopping = asyncio.Event()
        self._asking: asyncio.Task[Status] | None = None
        self._latest: Status | None = None
        # Lists of tokens are decoded one at a time, so all counts share one account for that.
        self._decoding, self._booking = Account(ledger), asyncio.Lock()
        self._counting = 0

    async def status(self) -> Status:
        """Callers that come together share one question, so any number of them cost nothing."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_status())
        return await asyncio.shield(self._asking)

    async def model(self) -> str:
        """The model's Hugging Face id, or its folder's name: callers need not learn the path."""
        path = PurePath((self._latest or await self.status()).model)
        return path.name if path.is_absolute() else str(path)

    async def count_tokens(self, exchange: Exchange, account: Account) -> int:
        """The worker answers with all of the tokens, which takes memory to decode."""
        context = (self._latest or await self.status()).context
        # A token stands for a byte at the least, and a template adds some of its own.
        tokens = min(exchange.size + 4096, max(COUNTED_TOKENS, context))
        self._counting += 1
        try:
            async with self._booking:
                await self._decoding.hold(max(self._decoding.nbytes, DECODED_BYTES * tokens))
            async with exchange.events(account, FRAME_BYTES * tokens) as events:
                return sum([len(each.tokens) async for each in events if isinstance(each, Tokens)])
        finally:
            self._counting -= 1
            if not self._counting:
                self._decoding.close()

    async def _ask_status(self) -> Status:
        [status] = [answer async for answer in astream(GetStatus(), self.home)]
        assert isinstance(status, Status)
        self._latest = status
        return status
