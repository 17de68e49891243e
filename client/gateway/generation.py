"""A request on its way through the service, and what has come back but not yet been sent."""

import asyncio
import time
from typing import Any

from pyrite.client.gateway.memory.accounts import Account
from pyrite.client.gateway.memory.spool import Spool
from pyrite.client.gateway.metrics import Metrics
from pyrite.client.gateway.protocols.reply import ProtocolReply
from pyrite.client.gateway.upstream import Exchange
from pyrite.shared.errors import PyriteError
from pyrite.shared.events import Accepted, Delta, Done
from pyrite.shared.sizes import MiB, round_up

STEP = 64 << 10


class Generation:
    def __init__(
        self, exchange: Exchange, reply: ProtocolReply[Any], account: Account, echo: bool
    ) -> None:
        self.reply = reply
        self._exchange, self._account = exchange, account
        # An echo brings the prompt back in one event, and its scores many tokens at a time.
        self._echo_bytes = 8 * exchange.size + MiB // 2 if echo else 0
        self._accepted: Accepted | None = None
        self._backlog = Spool()
        self._ending: Done | Exception | None = None
        self._news = asyncio.Event()

    async def follow(self, metrics: Metrics) -> None:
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
                        metrics.observe(event, time.monotonic() - began)
                        return self.end(event)
                    self._news.set()
                    await self._book()
        except Exception as error:
            self.end(error)

    async def next(self) -> Accepted | Delta | Done:
        while True:
            if accepted := self._accepted:
                self._accepted = None
                return accepted
            if delta := self._backlog.take():
                return delta
            if isinstance(self._ending, Exception):
                raise self._ending
            if self._ending:
                return self._ending
            self._news.clear()
            await self._news.wait()

    def end(self, ending: Done | Exception) -> None:
        self._ending = self._ending or ending
        self._news.set()

    def close(self) -> None:
        """A cancelled task lives on for a moment, and must not keep the answer alive."""
        del self.reply, self._backlog

    def _nbytes(self) -> int:
        """With a step to spare, so that the next event is paid for before it comes."""
        return round_up(self._echo_bytes + self._backlog.nbytes + self.reply.nbytes, STEP) + STEP

    async def _book(self) -> None:
        if (nbytes := Exchange.BYTES + self._nbytes()) > (most := self._account.ledger.most):
            raise PyriteError(
                f"The answer is over the {most // MiB} MiB that can be held for it. "
                "Stream it and read it as it comes, or ask for fewer logprobs."
            )
        await self._account.hold(nbytes)
