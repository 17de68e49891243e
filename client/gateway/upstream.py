"""The gateway's view of the daemon."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import PurePath

from pyrite.client.connection import Answer, astream
from pyrite.client.gateway.memory.accounts import Account
from pyrite.client.gateway.memory.sizes import size_of, too_long
from pyrite.shared.protocol.status import Status
from pyrite.shared.protocol.upload import MAX_REQUEST_BYTES
from pyrite.shared.requests import GetStatus, Request
from pyrite.shared.service.home import Home


class Exchange:
    """A request to the daemon. Once that is encoded, nothing in the gateway refers to it."""

    BYTES = 320 << 10  # its ZeroMQ sockets, and the buffers on the way to the client

    def __init__(self, request: Request, home: Home) -> None:
        self.size = size_of(request)
        if self.size > MAX_REQUEST_BYTES:
            raise too_long()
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
    def __init__(self, home: Home) -> None:
        self.home = home
        self.stopping = asyncio.Event()
        self._asking: asyncio.Task[Status] | None = None
        self._model, self._context = "", 0

    async def status(self) -> Status:
        """Callers that come together share one question, so any number of them cost nothing."""
        if not self._asking or self._asking.done():
            self._asking = asyncio.create_task(self._ask_status())
        return await asyncio.shield(self._asking)

    async def model(self) -> str:
        """The model's Hugging Face id, or its folder's name: callers need not learn the path."""
        if not self._model:
            await self.status()
        return self._model

    async def context(self) -> int:
        return self._context or (await self.status()).context

    async def _ask_status(self) -> Status:
        [status] = [answer async for answer in astream(GetStatus(), self.home)]
        assert isinstance(status, Status)
        path = PurePath(status.model)
        self._model, self._context = path.name if path.is_absolute() else str(path), status.context
        return status
