"""Counts a prompt's tokens. The worker answers with all of them, which takes memory to decode."""

import asyncio

from pyrite.client.gateway.memory.accounts import Account, Ledger
from pyrite.client.gateway.upstream import Exchange, Upstream
from pyrite.shared.events import Tokens

COUNTED_TOKENS = 131_072  # a worker counts this many, or a context's worth if that is more
FRAME_BYTES, DECODED_BYTES = 5, 48  # for each token


class Counter:
    """Answers are decoded one at a time, so all counts share one account for that."""

    def __init__(self, service: Upstream, ledger: Ledger) -> None:
        self._service = service
        self._shared, self._booking = Account(ledger), asyncio.Lock()
        self._counting = 0

    async def count(self, exchange: Exchange, account: Account) -> int:
        # A token stands for a byte at the least, and a template adds some of its own.
        tokens = min(exchange.size + 4096, max(COUNTED_TOKENS, await self._service.context()))
        self._counting += 1
        try:
            async with self._booking:
                await self._shared.hold(max(self._shared.nbytes, DECODED_BYTES * tokens))
            async with exchange.events(account, FRAME_BYTES * tokens) as events:
                return sum([len(each.tokens) async for each in events if isinstance(each, Tokens)])
        finally:
            self._counting -= 1
            if not self._counting:
                self._shared.close()
